#include "cli/launch.h"

#include "base/text.h"
#include "job/paddle/paddle.h"
#include "job/placement.h"
#include "job/plan.h"
#include "job/torchrun/torchrun.h"
#include "observe/metrics/server.h"
#include "supervise/guardian.h"
#include "supervise/on_event.h"

#include <stdio.h>
#include <unistd.h>

static void print_worker(struct plan *plan, const struct worker_plan *worker)
{
    struct arena arena = {0};
    printf("# %s, local rank %d", role_rank_name(&arena, worker->role_rank), worker->local_rank);
    if (plan->spec->cpus)
        printf(", on CPUs %s", bitset_format(&arena, &plan->spec->cpus[worker->local_rank], 0));
    putchar('\n');
    for (int channel = 0; channel < CHANNEL_COUNT; channel++)
        if (worker->streams[channel].path)
            printf("# logs to %s\n", worker->streams[channel].path);
    struct env variables = plan_variables(&arena, plan, worker);
    env_sort(&variables);
    for (int i = 0; i < variables.entries.count; i++) {
        const char *entry = env_entry_redacted(&arena, variables.entries.items[i]);
        printf("%s=%s \\\n", env_entry_name(&arena, entry),
               text_shell_quote(&arena, env_entry_value(entry)));
    }
    const struct strlist *argv = &worker->argv;
    for (int i = 0; i < argv->count; i++)
        printf("%s%c", text_shell_quote(&arena, argv->items[i]), i + 1 < argv->count ? ' ' : '\n');
    arena_free(&arena);
}

/* Plans the first attempt as a launch would, and prints each worker's part as shell commands. */
static int dry_run(const struct job_spec *spec)
{
    struct error error;
    struct generation generation;
    if (!generation_open(&generation, spec, 0, &error)) {
        generation_close(&generation);
        return error_report(&error);
    }
    if (spec->rdzv.has_assigned_ranks) {
        placement_for_dry_run(&generation, spec);
        printf("# As node %d of %d like it. Ranks, addresses and ports are assigned at the "
               "rendezvous.\n\n",
               generation.node_rank, generation.nodes);
    }
    struct job_dirs dirs = dirs_preview(spec);
    struct plan *plan = plan_make(spec, &dirs, &generation, true);
    for (int i = 0; i < spec->workers; i++) {
        if (i > 0)
            putchar('\n');
        print_worker(plan, &plan->workers[i]);
    }
    plan_free(plan);
    generation_close(&generation);
    return 0;
}

int launch_spec(struct invocation *invocation, const struct job_spec *spec)
{
    struct error error;
    if (spec->metrics_endpoint && !metrics_endpoint_is_valid(spec->metrics_endpoint)) {
        error_set(&error, ERROR_INVALID, "--metrics-port: expected a port, or HOST:PORT, not '%s'",
                  spec->metrics_endpoint);
        return error_report(&error);
    }
    return spec->dry_run ? dry_run(spec) : guardian_run(spec, invocation->process_argv);
}

typedef bool spec_reader(struct job_spec *spec, struct options *options, struct error *error);

static int launch(struct invocation *invocation, spec_reader *read_spec)
{
    struct job_spec spec;
    struct error error;
    spec_init(&spec, invocation->arena, environ);
    if (!read_spec(&spec, &invocation->options, &error))
        return on_event_refuse(&spec, &invocation->options, &error);
    return launch_spec(invocation, &spec);
}

static int launch_paddle(struct invocation *invocation)
{
    return launch(invocation, paddle_read);
}

static int launch_torchrun(struct invocation *invocation)
{
    return launch(invocation, torchrun_read);
}

static int launch_torch_launch(struct invocation *invocation)
{
    return launch(invocation, torchrun_read_launch);
}

static int launch_single_process(struct invocation *invocation)
{
    return launch(invocation, torchrun_read_single_process);
}

const struct cli_command run_command = {
    .name = "run",
    .operands = "SCRIPT [ARGUMENT...]",
    .summary = "Launch a job as python -m paddle.distributed.launch does",
    .description =
        "Starts a worker for each device and supervises them. Workers get Paddle's "
        "variables and PyTorch's. Each writes to workerlog.N in the log directory, and the "
        "first is shown. As in Paddle, a variable overrides its option.",
    .options = paddle_options,
    .run = launch_paddle,
};

const struct cli_command torchrun_command = {
    .name = "torchrun",
    .operands = "SCRIPT [ARGUMENT...]",
    .summary = "Launch a job as torchrun does",
    .description = "Starts workers with PyTorch's variables and supervises them. As in torchrun, "
                   "an option overrides its variable.",
    .options = torchrun_options,
    .run = launch_torchrun,
};

const struct cli_command torch_launch_command = {
    .name = "torch.distributed.launch",
    .operands = "SCRIPT [ARGUMENT...]",
    .summary = "Launch a job as python -m torch.distributed.launch does",
    .description = "The same as longboat torchrun, but the script's first argument is "
                   "--local-rank=N unless --use-env is given.",
    .options = torchrun_options,
    .run = launch_torch_launch,
};

const struct cli_command single_process_command = {
    .name = "single-process",
    .operands = "SCRIPT [ARGUMENT...]",
    .summary = "Supervise the one process of an accelerate launch",
    .description = "longboat accelerate runs this.",
    .options = torchrun_options,
    .run = launch_single_process,
};
