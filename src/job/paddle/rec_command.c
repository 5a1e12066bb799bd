/* The command of a PaddleRec job, which was written for a platform where `python` is the job's
 * Python and `sh` is bash. Dash drops the variables with dots that PaddleRec's trainers need. */
#include "job/paddle/rec.h"

#include "base/text.h"
#include "job/command.h"

#include <stdio.h>
#include <string.h>

static bool is_python(const char *word)
{
    return text_equal(word, "python") || text_equal(word, "python3");
}

static bool is_sh(const char *word)
{
    return text_equal(word, "sh") || text_equal(word, "/bin/sh");
}

static bool is_sh_script(const char *path)
{
    char line[sizeof "#! /bin/sh\n"] = "";
    FILE *file = fopen(path, "re");
    bool has_shebang =
        file && fgets(line, sizeof line, file) && text_starts(line, "#!") && strchr(line, '\n');
    if (file)
        fclose(file);
    return has_shebang && is_sh(text_trim(line + 2));
}

static bool read_python(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct strlist *words = &options->operands;
    int first = 1;
    first += first + 1 < words->count && text_equal(words->items[first], "-u");
    bool is_module = first + 1 < words->count && text_equal(words->items[first], "-m");
    first += is_module;
    struct options rest = *options;
    rest.operands = strlist_slice(words, first, words->count - first);
    struct python_call call = {.flags = (const char *const[]){"-u", is_module ? "-m" : NULL, NULL},
                               .script_is_file = !is_module};
    bool is_read = command_with_python(spec, &rest, call, error);
    /* Another flag may keep a standby's shim from loading. */
    spec->command.is_python = *words->items[first] != '-';
    return is_read;
}

/* Of `sh -c "python ..."`. */
static void name_python_in_text(const struct job_spec *spec, const struct options *options)
{
    const char **words = options->operands.items;
    if (options->operands.count < 3 || !is_sh(words[0]) || !text_equal(words[1], "-c"))
        return;
    const char *text = words[2] + strspn(words[2], " \t\n");
    size_t length = strcspn(text, " \t");
    if (is_python(arena_strndup(spec->arena, text, length)))
        words[2] = arena_printf(spec->arena, "%s -u%s",
                                text_shell_quote(spec->arena, command_python(spec, options)),
                                text + length);
}

/* Under the name sh, bash keeps to POSIX. */
static void prefer_bash(struct job_spec *spec)
{
    struct worker_command *command = &spec->command;
    const char *bash = command_find(spec, "bash");
    bool is_script =
        !is_sh(command->script) && command_find(spec, command->path) && is_sh_script(command->path);
    if (!bash || (!is_script && !is_sh(command->script)))
        return;
    struct strlist argv = {0};
    strlist_add(spec->arena, &argv, "sh");
    if (is_script)
        strlist_add(spec->arena, &argv, command->path);
    for (int i = 1; i < command->argv.count; i++)
        strlist_add(spec->arena, &argv, command->argv.items[i]);
    command->argv = argv;
    command->path = bash;
}

bool paddlerec_read_command(struct job_spec *spec, const struct options *options,
                            struct error *error)
{
    const char *first = options->operands.items[0];
    if (is_python(first) && options->operands.count > 1)
        return read_python(spec, options, error);
    if (text_ends(first, ".py"))
        return paddle_python_command(spec, options, error);
    name_python_in_text(spec, options);
    if (!command_direct(spec, options, error))
        return false;
    prefer_bash(spec);
    return true;
}
