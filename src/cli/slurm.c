/* What the batch script of a job that was submitted to Slurm runs. */
#include "cli/commands.h"
#include "submit/slurm/allocation.h"

static struct slurm_dir dir_of(const struct invocation *invocation)
{
    return (struct slurm_dir){invocation->arena, invocation->options.operands.items[0]};
}

static int run_batch(struct invocation *invocation)
{
    const struct strlist *operands = &invocation->options.operands;
    struct strlist srun = strlist_slice(operands, 1, operands->count - 1);
    if (srun.count == 0)
        return error_report(&(struct error){.kind = ERROR_INVALID,
                                            .message = "slurm-batch needs a command to run"});
    return slurm_batch_run(dir_of(invocation), &srun);
}

const struct cli_command slurm_batch_command = {
    .name = "slurm-batch",
    .operands = "DIR SRUN...",
    .summary = "Supervise the nodes of a job that was submitted to Slurm",
    .description = "The batch script of 'longboat submit' runs this.",
    .options = help_only,
    .run = run_batch,
};

static const struct option_def task_definitions[] = {
    {"unshielded", .kind = OPTION_SWITCH,
     .help = "Keep the launcher among the task's descendants."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group task_group = {"Options", task_definitions, TIER_NATIVE};

static int run_task(struct invocation *invocation)
{
    return slurm_task_run(dir_of(invocation), !option(&invocation->options, "unshielded")->number);
}

const struct cli_command slurm_task_command = {
    .name = "slurm-task",
    .operands = "DIR",
    .summary = "Be one node of a job that was submitted to Slurm",
    .description = "The batch script of 'longboat submit' has srun run this.",
    .options = (const struct option_group *const[]){&task_group, NULL},
    .run = run_task,
};
