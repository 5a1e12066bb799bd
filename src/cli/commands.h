/* Longboat's commands. Each is a table of options and a function; --help, the man page and shell
 * completion are generated from the tables. */
#pragma once

#include "base/options.h"

struct invocation {
    struct arena *arena;
    struct options options;
    char **process_argv; /* as main() got it; the options hold copies */
};

struct submitted;

struct cli_command {
    const char *name;
    const char *operands;        /* as usage shows them; in brackets if they are optional */
    const char *choices;         /* the words that its operand may be, or NULL for a file */
    bool takes_options_anywhere; /* among its operands too */
    const char *summary;
    const char *description;
    const struct option_group *const *options;
    int (*run)(struct invocation *invocation);
    /* Optional. Runs instead when the operand is the id of a submitted job. */
    int (*run_submitted)(struct invocation *invocation, struct submitted *job);
};

/* Those that are not internal. Ends with NULL. */
extern const struct cli_command *const cli_commands[];

extern const struct cli_command pod_command;
extern const struct cli_command run_command, torchrun_command, submit_command, node_command,
    status_command, logs_command, stacks_command, stop_command, restart_command, report_command,
    coordinator_command, serve_command, checkpoint_command, completion_command, man_command;
extern const struct cli_command exec_command, accelerate_command, deepspeed_command,
    torch_launch_command, single_process_command;
extern const struct cli_command slurm_batch_command, slurm_task_command;
extern const struct cli_command ssh_host_command, ssh_exec_command;

/* The table of a command that has no option but --help. */
extern const struct option_group *const help_only[];

#define LONGBOAT_SUMMARY "start distributed training jobs and keep them alive"
