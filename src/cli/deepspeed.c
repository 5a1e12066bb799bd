/* `longboat deepspeed`, which is either one node's launcher or starts a hostfile's hosts. */
#include "job/deepspeed/deepspeed.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "cli/launch.h"
#include "submit/deepspeed.h"
#include "supervise/on_event.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

static void set_log_level(const struct options *options)
{
    const char *level = option(options, "log_level")->text;
    if (option(options, "quiet")->number || text_equal(level, "error") ||
        text_equal(level, "critical"))
        log_set_level(LOG_LEVEL_ERROR);
    else if (text_equal(level, "warning"))
        log_set_level(LOG_LEVEL_WARNING);
}

static int run_job(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct deepspeed_resources resources;
    struct job_spec spec;
    struct error error;
    spec_init(&spec, invocation->arena, environ);
    if (!deepspeed_read_resources(options, &spec.inherited, spec.submission, &resources, &error))
        return on_event_refuse(&spec, options, &error);
    if (deepspeed_starts_hosts(options, &resources))
        return deepspeed_submit(&spec, options, &resources.hosts);
    return deepspeed_read(&spec, options, &resources, &error)
               ? launch_spec(invocation, &spec)
               : on_event_refuse(&spec, options, &error);
}

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    set_log_level(options);
    if (!option(options, "save_pid")->number || option(options, "dry-run")->number)
        return run_job(invocation);
    const char *pid = arena_printf(invocation->arena, "%d", (int)getpid());
    const char *path = arena_printf(invocation->arena, "/tmp/%s.deepspeed", pid);
    if (!file_replace(path, pid, strlen(pid), 0644, FILE_UNSYNCED)) {
        log_error("--save_pid: cannot write %s: %s", path, strerror(errno));
        return STATUS_INTERNAL;
    }
    int status = run_job(invocation);
    unlink(path);
    return status;
}

const struct cli_command deepspeed_command = {
    .name = "deepspeed",
    .operands = "SCRIPT [ARGUMENT...]",
    .summary = "Launch a job as DeepSpeed's launcher does",
    .description = "Starts a worker for each slot, with DeepSpeed's variables and --local_rank=N, "
                   "and supervises them. A hostfile's hosts are started through ssh, in the same "
                   "directory and with the variables of .deepspeed_env.",
    .options = deepspeed_options,
    .run = run,
};
