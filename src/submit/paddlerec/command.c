#include "submit/paddlerec/command.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "job/paddle/paddlerec.h"
#include "submit/interrupts.h"

#include <string.h>
#include <unistd.h>

static struct strlist words_of(struct arena *arena, const char *const *words)
{
    struct strlist list = {0};
    while (*words)
        strlist_add(arena, &list, *words++);
    return list;
}

/* Quotes the workspace so that it stays one word, inside or outside the line's own quotes. */
static const char *replace_workspace_quoted(const struct rec_config *config, const char *text)
{
    const char *quoted = text_shell_quote(config->arena, config->workspace);
    struct buffer out = {0};
    char quote[2] = "";
    for (size_t length; *text; text += length) {
        if (text_starts(text, WORKSPACE_PLACEHOLDER)) {
            length = strlen(WORKSPACE_PLACEHOLDER);
            buffer_printf(&out, "%s%s%s", quote, quoted, quote);
            continue;
        }
        bool is_pair = *quote != '\'' && ((*text == '\\' && text[1]) || text_starts(text, "${"));
        length = is_pair ? 2 : 1;
        if (*quote ? *text == *quote : strchr("'\"", *text) != NULL)
            *quote = (char)(*quote ? '\0' : *text);
        buffer_append(&out, text, length);
    }
    return buffer_finish(&out, config->arena);
}

static bool read_shell_line(const struct rec_config *config, struct rec_command *command,
                            struct error *error)
{
    static const char *const builtins[] = {"exec",   "exit",   "cd",   "source", ".", "eval",
                                           "export", "ulimit", "time", "!",      ":", NULL};
    const char *text = replace_workspace_quoted(config, command->source->text);
    struct shell_words split;
    /* In a comment or a here-document a lone quote is fine, so that is left to the shell. */
    if (!shell_words_split(config->arena, text, &split) && !split.needs_shell)
        return value_fail(command->source, error, "a quote is not closed");
    bool is_builtin = split.words.count > 0 && text_is_among(split.words.items[0], builtins);
    command->words = split.needs_shell || is_builtin
                         ? words_of(config->arena, ARGV("sh", "-c", text))
                         : split.words;
    return true;
}

static bool read_words(const struct rec_config *config, struct rec_command *command,
                       struct error *error)
{
    const struct value *source = command->source;
    if (source->kind == VALUE_MAP)
        return value_fail(source, error,
                          "expected a command line, or a list of its words; put a line that "
                          "starts with { in quotes");
    if (source->kind != VALUE_LIST && !read_shell_line(config, command, error))
        return false;
    for (int i = 0; i < source->count; i++) {
        const struct value *word = source->items[i];
        if (!value_is_scalar(word))
            return value_fail(word, error, "expected a word; put it in quotes");
        strlist_add(config->arena, &command->words,
                    rec_replace_workspace(config->arena, word->text, config->workspace));
    }
    if (command->words.count <= 0 || !*command->words.items[0])
        return value_fail(source, error, "expected a program to run");
    return true;
}

/* paddlerec.run goes through the file's own modes on each node. In collective mode it also starts
 * workers by itself, and outside PaddleCloud it ends at once, as if all were well. */
static bool can_use_paddlerec_run(const struct rec_runner *runner)
{
    struct strlist modes = {0};
    if (runner->is_collective ||
        !rec_config_modes(runner->config, NULL, &modes, &(struct error){0}))
        return false;
    return modes.count == 1 && text_equal(modes.items[0], runner->name);
}

static bool is_given(const struct value *value)
{
    return value && (value->kind != VALUE_STRING || !text_is_blank(value->text));
}

bool rec_command_choose(const struct rec_runner *runner, const struct value *start_cmd,
                        const char *config_path, struct rec_command *command, struct error *error)
{
    const struct rec_config *config = runner->config;
    const struct value *own = value_get(runner->keys, "command");
    *command = (struct rec_command){.source = is_given(own)         ? own
                                              : is_given(start_cmd) ? start_cmd
                                                                    : NULL};
    if (command->source && !read_words(config, command, error))
        return false;
    int module = strlist_find(&command->words, "-m") + 1;
    bool is_paddlerec_run =
        command->source && module > 1 && text_equal(command->words.items[module], "paddlerec.run");
    if (is_paddlerec_run && !can_use_paddlerec_run(runner)) {
        log_info("%s:%d: paddlerec.run would not run just the runner %s, so its trainer is started "
                 "directly",
                 command->source->file, command->source->line, runner->name);
        command->source = NULL;
    }
    if (!command->source)
        command->words =
            words_of(config->arena, ARGV("python", "-m", "paddlerec.core.factory", config_path));
    command->needs_paddlerec = is_paddlerec_run || !command->source;
    if (!command->needs_paddlerec)
        return true;
    return rec_runner_check_for_trainer(runner, error);
}

int rec_command_script_index(const struct strlist *words)
{
    const char *first = words->items[0];
    const char *name = basename(first);
    bool is_interpreter = (text_starts(name, "python") && !text_ends(name, ".py")) ||
                          text_equal(name, "sh") || text_equal(name, "bash");
    if (!is_interpreter)
        return name != first || text_ends(name, ".py") ? 0 : -1;
    for (int i = 1; i < words->count; i++) {
        const char *word = words->items[i];
        if (*word != '-')
            return i;
        if (text_equal(word, "-m") || text_equal(word, "-c"))
            break;
        i += text_equal(word, "-X") || text_equal(word, "-W") || text_equal(word, "-o");
    }
    return -1;
}

bool rec_command_resolve(struct job_spec *spec, const struct strlist *options,
                         const struct strlist *words, struct error *error)
{
    struct options parsed;
    if (!options_parse(&parsed, spec->arena, paddle_options,
                       options->count ? options->items : (const char *const[]){NULL}, error))
        return false;
    parsed.operands = words_of(spec->arena, words->items);
    return paddlerec_read_command(spec, &parsed, error);
}

/* For Python 2 as well. Importing the package's top does not import Paddle. */
#define PROBE "import os, paddlerec; print(os.path.abspath(list(paddlerec.__path__)[0]))"

enum {
    PROBE_TIMEOUT = 60000
};

const char *rec_package_base(struct arena *arena, const char *python, const struct strlist *options)
{
    struct job_spec spec = {.arena = arena, .inherited = env_from(arena, environ)};
    const char *base = env_get_or(&spec.inherited, "PACKAGE_BASE", NULL);
    if (base)
        return base;
    if (python)
        env_set(&spec.inherited, "PYTHON_EXEC", python);
    struct strlist probe = words_of(arena, ARGV("python", "-c", PROBE));
    struct subprocess_result result;
    struct error error;
    if (!rec_command_resolve(&spec, options, &probe, &error))
        return NULL;
    struct subprocess_options call = {
        .argv = spec.command.argv.items, .timeout = PROBE_TIMEOUT, .cancel_fd = interrupts_fd()};
    if (!subprocess_check(arena, call, &result, &error))
        return NULL;
    /* A sitecustomize may have printed something first. */
    struct strlist lines =
        strlist_split(arena, text_trim(arena_strdup(arena, result.output)), '\n');
    return lines.count > 0 ? lines.items[lines.count - 1] : NULL;
}
