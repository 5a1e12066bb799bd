/* `longboat exec` and `longboat accelerate`: another tool's launcher becomes Longboat. */
#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "cli/commands.h"
#include "job/command.h"
#include "job/torchrun/torchrun.h"
#include "submit/node_dir.h"
#include "supervise/exec/tool.h"
#include "supervise/on_event.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The tool may change its directory before it starts a job. */
static const char *as_word_for_any_dir(struct arena *arena, struct option_value value)
{
    bool is_on_path = text_equal(value.def->names, "python") && !strchr(value.text, '/');
    if (value.def->kind == OPTION_PATH && !is_on_path && !text_is_blank(value.text) &&
        !strstr(value.text, "://"))
        value.text = path_absolute(arena, value.text);
    return option_value_as_word(arena, &value);
}

static const char *words_of(const struct options *options, bool inherited)
{
    struct strlist words = {0};
    for (const struct option_value *value = options->values;
         value < options->values + options->count; value++)
        if (value->source && value->is_inherited == inherited)
            strlist_add(options->arena, &words, as_word_for_any_dir(options->arena, *value));
    if (inherited)
        strlist_extend(options->arena, &words, &options->passed_over);
    return shell_words_join(options->arena, &words);
}

static int run_tool(struct job_spec *spec, const struct options *options, const char *flags,
                    const struct strlist *argv)
{
    /* These stay apart, since the options that the tool gives its launcher win over them. */
    const char *defaults = words_of(options, true);
    if (*defaults)
        setenv(OPTIONS_VARIABLE, defaults, true);
    unsetenv(CALLING_PYTHON);
    spec->lifecycle.shutdown_timeout = option(options, "shutdown-timeout")->number;
    on_event_read_options(spec, options);
    struct exec_settings settings = {.program = own_program_path(spec->arena),
                                     .options = words_of(options, false),
                                     .flags = flags,
                                     .has_one_job = *flags};
    return tool_run(spec, &settings, argv);
}

static int run_exec(struct invocation *invocation)
{
    struct job_spec spec;
    struct error error;
    spec_init(&spec, invocation->arena, environ);
    /* The command may work for hours before it starts a job. */
    if (!torchrun_check_part(&spec, &invocation->options, &error))
        return error_report(&error);
    return run_tool(&spec, &invocation->options, "", &invocation->options.operands);
}

static const char *own_flags(const struct options *options)
{
    struct buffer lines = {0};
    for (int i = 0; i < options->count; i++) {
        const struct option_def *def = options->values[i].def;
        if (option_is_own(&options->values[i]) || &options->values[i] == option(options, "nnodes"))
            buffer_printf(&lines, "%s %d\n", option_names(options->arena, def).items[0],
                          def->kind != OPTION_SWITCH);
    }
    return buffer_finish(&lines, options->arena);
}

/* That of the interpreter that was asked for or that Longboat is installed with, or else PATH's.
 * Through a link named accelerate, either could be that link. */
static struct strlist find_accelerate(const struct job_spec *spec, const struct options *options,
                                      bool is_link)
{
    struct strlist argv = {0};
    const char *python = command_python(spec, options), *slash = strrchr(python, '/');
    const char *beside =
        slash ? arena_printf(spec->arena, "%.*s/accelerate", (int)(slash - python), python) : NULL;
    if (!is_link && beside && command_find(spec, beside))
        strlist_add(spec->arena, &argv, beside);
    else if (!is_link && command_find(spec, "accelerate"))
        strlist_add(spec->arena, &argv, "accelerate");
    else
        argv_extend(spec->arena, &argv, ARGV(python, "-m", "accelerate.commands.accelerate_cli"));
    return argv;
}

static int run_accelerate(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    bool is_link = text_equal(basename(invocation->process_argv[0]), "accelerate");
    struct job_spec spec;
    spec_init(&spec, invocation->arena, environ);
    struct strlist argv = find_accelerate(&spec, options, is_link);
    strlist_extend(spec.arena, &argv, &options->operands);
    if (text_equal(options->operands.items[0], "launch"))
        return run_tool(&spec, options, own_flags(options), &argv);
    if (!is_link) {
        log_error("expected 'longboat accelerate launch', not '%s'; run accelerate itself for its "
                  "other commands",
                  options->operands.items[0]);
        return STATUS_USAGE;
    }
    struct error error;
    pid_t pid = subprocess_spawn(
        &(struct subprocess_options){.argv = argv.items, .inherits_stdin = true}, NULL, &error);
    return pid < 0 ? error_report(&error) : subprocess_wait(pid);
}

const struct cli_command exec_command = {
    .name = "exec",
    .operands = "COMMAND [ARGUMENT...]",
    .summary = "Run a command, with Longboat in place of its torchrun",
    .description = "For scripts and tools that start torchrun, torch.distributed.launch, "
                   "accelerate or deepspeed. Each job gets these options, which win over those "
                   "that the command gives it. The report, the exit status and the handling of "
                   "signals are the job's.",
    .options = torchrun_options,
    .run = run_exec,
};

const struct cli_command accelerate_command = {
    .name = "accelerate",
    .operands = "launch [OPTION...] SCRIPT [ARGUMENT...]",
    .choices = "launch",
    .summary = "Launch a job as accelerate launch does",
    .description = "Runs the installed accelerate as longboat exec would, so its options and "
                   "config files mean what they always do. They follow the word launch, and "
                   "Longboat's own options may come before or among them.",
    .options = torchrun_options,
    .run = run_accelerate,
};
