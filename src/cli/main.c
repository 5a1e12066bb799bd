/* The program's entry: finds the command, parses its options and runs it. */
#include "base/log.h"
#include "base/subprocess.h"
#include "base/text.h"
#include "cli/commands.h"
#include "cli/help.h"
#include "cli/watch/submitted.h"
#include "job/paddle/paddle.h"
#include "submit/node_job.h"
#include "supervise/exec/exec_dir.h"
#include "supervise/on_event.h"
#include "supervise/server_wait.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const struct cli_command *const cli_commands[] = {
    &run_command,         &torchrun_command, &accelerate_command,
    &deepspeed_command,   &exec_command,     &submit_command,
    &status_command,      &logs_command,     &stacks_command,
    &stop_command,        &restart_command,  &report_command,
    &coordinator_command, &serve_command,    &checkpoint_command,
    &completion_command,  &man_command,      NULL};

static const struct cli_command *const internal_commands[] = {
    &node_command,         &slurm_batch_command,    &slurm_task_command,
    &pod_command,          &ssh_host_command,       &ssh_exec_command,
    &torch_launch_command, &single_process_command, NULL,
};

static const struct cli_command *find_command(const char *name)
{
    struct suggestion best = {0};
    for (const struct cli_command *const *command = internal_commands; *command; command++)
        if (text_equal((*command)->name, name))
            return *command;
    for (const struct cli_command *const *command = cli_commands; *command; command++) {
        if (text_equal((*command)->name, name))
            return *command;
        suggestion_consider(&best, name, (*command)->name);
    }
    if (best.word)
        log_error("unknown command '%s'; did you mean 'longboat %s'?", name, best.word);
    else
        log_error("unknown command '%s'; a job starts with 'longboat run' for Paddle or "
                  "'longboat torchrun' for PyTorch",
                  name);
    return NULL;
}

/* The parser stops at an operand, so it is run again with each taken out. */
static bool parse_command_line(const struct cli_command *command, struct invocation *invocation,
                               const char *const *args, struct error *error)
{
    struct arena *arena = invocation->arena;
    struct options *options = &invocation->options;
    struct strlist operands = {0};
    while (options_parse(options, arena, command->options, args, error)) {
        if (!command->takes_options_anywhere)
            return true;
        if (options->operands.count == 0 || option(options, "help")->number) {
            options->operands = operands;
            return true;
        }
        struct strlist others = {.items = arena_alloc(arena, 1, sizeof(char *))};
        for (; *args; args++)
            strlist_add(arena, *args == options->operands.items[0] ? &operands : &others, *args);
        args = others.items;
    }
    return false;
}

static bool add_options(const struct cli_command *command, struct options *options,
                        struct error *error)
{
    const char *secret = getenv(SECRET_OPTIONS_VARIABLE);
    const char *own_state_dir = option(options, "state-dir")->text;
    if ((secret && !options_override(options, secret, SECRET_OPTIONS_VARIABLE, error)) ||
        !exec_dir_join(options, error) ||
        !options_inherit(options, getenv(SUBMITTED_OPTIONS_VARIABLE), paddle_options, error) ||
        !options_inherit(options, getenv(OPTIONS_VARIABLE), paddle_options, error))
        return false;
    /* An exec below another leaves the choice to its own jobs. */
    return option(options, "state-dir")->text == own_state_dir || command == &exec_command ||
           exec_dir_choose_state_dir(options, error);
}

static int refuse(const struct invocation *invocation, const struct error *error)
{
    struct job_spec spec;
    spec_init(&spec, invocation->arena, environ);
    return on_event_refuse(&spec, &invocation->options, error);
}

/* A launch that a worker starts gets none of the added options: it would share the job's state
 * directory, name and ports. */
static int run_launcher(const struct cli_command *command, struct invocation *invocation)
{
    struct error error;
    bool ok = add_options(command, &invocation->options, &error);
    unsetenv(SECRET_OPTIONS_VARIABLE);
    unsetenv(SUBMITTED_OPTIONS_VARIABLE);
    unsetenv(OPTIONS_VARIABLE);
    int status = ok ? command->run(invocation) : refuse(invocation, &error);
    exec_dir_leave(status);
    return status;
}

static int execute(const struct cli_command *command, struct invocation *invocation,
                   const char *const *args)
{
    struct error error;
    if (!parse_command_line(command, invocation, args, &error))
        return error_report(&error);
    if (option(&invocation->options, "help")->number) {
        help_print_command(invocation->arena, command);
        return 0;
    }
    if (*command->operands && *command->operands != '[' &&
        invocation->options.operands.count == 0) {
        log_error("%s needs %s; see 'longboat %s --help'", command->name,
                  strstr(command->operands, "SCRIPT") ? "a script to run" : command->operands,
                  command->name);
        return STATUS_USAGE;
    }
    if (command->run_submitted && submitted_is_meant(invocation))
        return submitted_run(command, invocation);
    if (options_take_a_script(&invocation->options))
        return run_launcher(command, invocation);
    return command->run(invocation);
}

/* The command that a link of this name stands for, or NULL. */
static const char *command_of_link(const char *name)
{
    if (text_equal(name, "fleetrun"))
        return "run";
    return text_is_among(name, ARGV("torchrun", "deepspeed", "accelerate")) ? name : NULL;
}

static int dispatch(struct invocation *invocation, const struct strlist *args)
{
    const char *first = args->count > 0 ? args->items[0] : NULL;
    if (text_equal(first, "--version") || text_equal(first, "version")) {
        puts("longboat " LONGBOAT_VERSION);
        return 0;
    }
    bool help = text_equal(first, "--help") || text_equal(first, "-h") || text_equal(first, "help");
    if (!first || (help && args->count == 1)) {
        help_print_overview(first ? stdout : stderr);
        return first ? 0 : STATUS_USAGE;
    }
    const struct cli_command *command = find_command(help ? args->items[1] : first);
    if (!command)
        return STATUS_USAGE;
    return execute(command, invocation,
                   help ? (const char *const[]){"--help", NULL} : args->items + 1);
}

int main(int argc, char **argv)
{
    if (argc > 0 && text_equal(argv[0], WAITING_TRAINER))
        return server_wait_run_trainer(argv);
    /* Otherwise the first file that is opened would become a closed stdin, stdout or stderr. */
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0)
            open("/dev/null", O_RDWR);
    struct arena arena = {0};
    struct strlist args = {0};
    const char *command = argc > 0 ? command_of_link(basename(argv[0])) : NULL;
    if (command)
        strlist_add(&arena, &args, arena_strdup(&arena, command));
    for (int i = 1; i < argc; i++)
        strlist_add(&arena, &args, arena_strdup(&arena, argv[i]));
    int status = dispatch(&(struct invocation){.arena = &arena, .process_argv = argv}, &args);
    arena_free(&arena);
    if (fflush(stdout) != 0 || ferror(stdout)) {
        log_error("cannot write to standard output");
        return status ? status : STATUS_INTERNAL;
    }
    return status;
}
