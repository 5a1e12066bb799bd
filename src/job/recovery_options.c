#include "job/recovery_options.h"

#include "base/text.h"

enum {
    STARTUP_FACTOR = 5,
    SHORTEST_STARTUP = 60000,
    /* A failure within this time of a start is taken for a crash loop. A warm start is soon over.
     */
    STEADY_AFTER = 30000,
    STEADY_AFTER_WARM_START = 1000,
};

static const struct option_def definitions[] = {
    {"standby", .kind = OPTION_SWITCH,
     .help = "Keep a second Python beside each worker, with its packages imported, to take over at "
             "a restart."},
    {"standby-cuda", .kind = OPTION_SWITCH,
     .help = "The same, with a CUDA context made beforehand. That takes GPU memory."},
    {"stuck-timeout", .kind = OPTION_SECONDS, .value = "SECONDS",
     .help = "After a crash or a hang, kill a worker that stays idle for this long, in any call, "
             "after SIGTERM. Otherwise only those that wait for a collective are, and after a hang "
             "all that stay idle for 3 s. 0 kills none."},
    {"hang-warning", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "10m",
     .help = "After this long with no progress, say where the ranks are and stop nothing. 0 never "
             "does."},
    {"hang-timeout", .kind = OPTION_SECONDS, .value = "SECONDS",
     .help =
         "Take a job for hung after this long with no output from any rank, or with no heartbeat "
         "once there has been one. Show its stacks, and restart it or exit with 124."},
    {"startup-timeout", .kind = OPTION_SECONDS, .value = "SECONDS",
     .help = "The same before an attempt's first heartbeat, or its first output if the "
             "script sends none. Otherwise five times --hang-timeout, and at least 60."},
    {"health-check", .value = "COMMAND",
     .help = "A shell command that this node runs before each generation. If it fails, the node is "
             "set aside and a spare takes over."},
    {"health-check-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "120",
     .help = "A health check that takes longer has failed."},
    {"max-node-failures", .kind = OPTION_INTEGER, .value = "N", .fallback = "3",
     .max = MAX_RESTARTS,
     .help = "Set a node aside once it has caused this many failures, if the job can do without "
             "it. 0 never does."},
    {0},
};

const struct option_group recovery_options = {"Recovery", definitions, TIER_LONGBOAT};

static bool read_hang_rules(struct health_config *health, const struct options *options,
                            struct error *error)
{
    const struct option_value *hang = option(options, "hang-timeout");
    const struct option_value *startup = option(options, "startup-timeout");
    health->hang_warning = option(options, "hang-warning")->number;
    health->hang_timeout = hang->number;
    health->startup_timeout = startup->text
                                  ? startup->number
                                  : clock_later(hang->number * STARTUP_FACTOR, SHORTEST_STARTUP);
    if (startup->text && !hang->number)
        return fail_invalid(error, "%s needs --hang-timeout", startup->source);
    return health->startup_timeout > 0 || option_fail(startup, error, "a time above 0");
}

bool recovery_options_read(struct job_spec *spec, const struct options *options,
                           struct error *error)
{
    const struct option_value *check = option(options, "health-check");
    const struct option_value *patience = option(options, "health-check-timeout");
    const struct option_value *stuck = option(options, "stuck-timeout");
    spec->standby.with_cuda = option(options, "standby-cuda")->number;
    spec->standby.enabled = option(options, "standby")->number || spec->standby.with_cuda;
    spec->restarts.steady_after = spec->standby.enabled ? STEADY_AFTER_WARM_START : STEADY_AFTER;
    spec->lifecycle.stuck_timeout = stuck->text ? stuck->number : NEVER;
    spec->health.check = check->text;
    spec->health.check_timeout = patience->number;
    spec->health.max_node_failures = (int)option(options, "max-node-failures")->number;
    if (check->text && text_is_blank(check->text))
        return option_fail(check, error, "a shell command");
    if (patience->source && !check->text)
        return fail_invalid(error, "%s needs --health-check", patience->source);
    if (patience->number == 0)
        return option_fail(patience, error, "a time above 0");
    return read_hang_rules(&spec->health, options, error);
}
