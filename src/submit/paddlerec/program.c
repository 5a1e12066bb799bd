#include "submit/paddlerec/program.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "job/paddle/paddlerec.h"
#include "submit/shell_words.h"

#include <string.h>

static struct strlist words_of(struct arena *arena, const char *const *words)
{
    struct strlist list = {0};
    while (*words)
        strlist_add(arena, &list, *words++);
    return list;
}

/* The workspace stays one piece of text, within quotes or without. */
static const char *put_quoted_workspace(const struct config *config, const char *text)
{
    const char *quoted = text_shell_quote(config->arena, config->workspace);
    struct buffer out = {0};
    char open[2] = "";
    for (size_t length; *text; text += length) {
        if (text_starts(text, WORKSPACE_MARK)) {
            length = strlen(WORKSPACE_MARK);
            buffer_printf(&out, "%s%s%s", open, quoted, open);
            continue;
        }
        bool is_pair = *open != '\'' && ((*text == '\\' && text[1]) || text_starts(text, "${"));
        length = is_pair ? 2 : 1;
        if (*open ? *text == *open : strchr("'\"", *text) != NULL)
            *open = (char)(*open ? '\0' : *text);
        buffer_append(&out, text, length);
    }
    return buffer_finish(&out, config->arena);
}

static bool starts_with_builtin(const struct strlist *words)
{
    static const char *const builtins[] = {"exec",   "exit",   "cd",   "source", ".", "eval",
                                           "export", "ulimit", "time", "!",      ":", NULL};
    return words->count > 0 && text_is_among(words->items[0], builtins);
}

static bool read_text(const struct config *config, struct program *program, struct error *error)
{
    const char *text = put_quoted_workspace(config, program->source->text);
    struct shell_words split;
    /* In a comment or a here-document a lone quote is fine, so then the shell must judge. */
    if (!shell_words_split(config->arena, text, &split) && !split.needs_shell)
        return value_refuse(program->source, error, "a quote is not closed");
    program->words = split.needs_shell || starts_with_builtin(&split.words)
                         ? words_of(config->arena, (const char *const[]){"sh", "-c", text, NULL})
                         : split.words;
    return true;
}

static bool read_words(const struct config *config, struct program *program, struct error *error)
{
    const struct value *source = program->source;
    if (source->kind == VALUE_MAP)
        return value_refuse(source, error,
                            "expected a command line, or a list of its words; put a line that "
                            "starts with { in quotes");
    if (source->kind != VALUE_LIST && !read_text(config, program, error))
        return false;
    for (int i = 0; i < source->count; i++) {
        const struct value *word = source->items[i];
        if (word->kind == VALUE_LIST || word->kind == VALUE_MAP)
            return value_refuse(word, error, "expected a word; put it in quotes");
        strlist_add(config->arena, &program->words,
                    workspace_put(config->arena, word->text, config->workspace));
    }
    return (program->words.count > 0 && *program->words.items[0]) ||
           value_refuse(source, error, "expected a program to run");
}

static bool runs_module(const struct strlist *words, const char *module)
{
    int place = strlist_find(words, "-m");
    return place > 0 && place + 1 < words->count && text_equal(words->items[place + 1], module);
}

/* paddlerec.run goes through the file's own modes on each node. In collective mode it also starts
 * workers by itself, and outside PaddleCloud it ends at once, as if all were well. */
static bool suits_paddlerec_run(const struct runner *runner)
{
    struct strlist modes = {0};
    return !runner->is_collective &&
           config_modes(runner->config, NULL, &modes, &(struct error){0}) && modes.count == 1 &&
           text_equal(modes.items[0], runner->name);
}

static const struct value *given(const struct value *value)
{
    return value && value->kind == VALUE_STRING && text_is_blank(value->text) ? NULL : value;
}

bool program_choose(const struct runner *runner, const struct value *start_cmd,
                    const char *config_path, struct program *program, struct error *error)
{
    const struct config *config = runner->config;
    const struct value *command = given(value_get(runner->keys, "command"));
    *program = (struct program){.source = command ? command : given(start_cmd)};
    if (program->source && !read_words(config, program, error))
        return false;
    bool is_paddlerec_run = program->source && runs_module(&program->words, "paddlerec.run");
    if (is_paddlerec_run && !suits_paddlerec_run(runner)) {
        log_info("%s:%d: paddlerec.run would not run just the runner %s, so its trainer is started "
                 "directly",
                 program->source->file, program->source->line, runner->name);
        program->source = NULL;
    }
    if (!program->source)
        program->words =
            words_of(config->arena, (const char *const[]){"python", "-m", "paddlerec.core.factory",
                                                          config_path, NULL});
    program->needs_paddlerec = is_paddlerec_run || !program->source;
    return !program->needs_paddlerec || runner_check_for_trainer(runner, error);
}

int program_script(const struct strlist *words)
{
    const char *first = words->items[0];
    const char *name = strrchr(first, '/') ? strrchr(first, '/') + 1 : first;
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

bool program_resolve(struct job_spec *spec, const struct strlist *options,
                     const struct strlist *words, struct error *error)
{
    struct options parsed;
    if (!options_parse(&parsed, spec->arena, paddle_options,
                       options->count ? options->items : (const char *const[]){NULL}, error))
        return false;
    parsed.operands = words_of(spec->arena, words->items);
    return paddlerec_read_command(spec, &parsed, error);
}
