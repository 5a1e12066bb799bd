/* The commands that launch a job. They differ only in their dialect. */
#include "cli/commands.h"
#include "cli/dry_run.h"
#include "job/paddle/paddle.h"
#include "job/torchrun/torchrun.h"
#include "observe/metrics/server.h"
#include "supervise/guardian.h"

#include <unistd.h>

typedef bool spec_reader(struct job_spec *spec, struct options *options, struct error *error);

static int launch(struct invocation *invocation, spec_reader *read_spec)
{
    struct job_spec spec;
    struct error error;
    spec_init(&spec, invocation->arena, environ);
    if (!read_spec(&spec, &invocation->options, &error))
        return error_report(&error);
    if (spec.metrics_endpoint && !metrics_endpoint_is_valid(spec.metrics_endpoint)) {
        error_set(&error, ERROR_INVALID, "--metrics-port: expected a port, or HOST:PORT, not '%s'",
                  spec.metrics_endpoint);
        return error_report(&error);
    }
    return spec.dry_run ? dry_run(&spec) : guardian_run(&spec, invocation->process_argv);
}

static int launch_paddle(struct invocation *invocation)
{
    return launch(invocation, paddle_read);
}

static int launch_torchrun(struct invocation *invocation)
{
    return launch(invocation, torchrun_read);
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
