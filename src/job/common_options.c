#include "job/common_options.h"

#include "base/files.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "job/rdzv_options.h"

#include <string.h>
#include <sys/stat.h>

enum {
    MAX_NAME_BYTES = 100,
    PAGER_TIMEOUT = 3600 * 1000,
    STARTUP_FACTOR = 5, /* times --hang-timeout */
    MIN_STARTUP_TIMEOUT = 60000,
    /* A failure within this time of a start counts as a crash loop. A standby starts sooner. */
    STEADY_AFTER = 30000,
    STEADY_AFTER_WARM_START = 1000,
};

static const struct option_def common_definitions[] = {
    {"python", .kind = OPTION_PATH, .value = "PROGRAM",
     .help = "The Python interpreter for workers. Otherwise PYTHON_EXEC, the one in the "
             "environment that Longboat is installed in, or python3 on PATH."},
    {"name", .value = "NAME",
     .help = "A name for the job, which status, logs, stop and the other commands take."},
    {"on-event", .value = "COMMAND",
     .help = "A shell command that runs once for the job on each failure, hang warning, restart "
             "and end, with the event as JSON on its standard input."},
    {"on-event-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1, .default_text = "10",
     .help = "That command is killed after this long."},
    {"dry-run", .kind = OPTION_SWITCH,
     .help = "Print each worker's command and variables, and start nothing."},
    {"fatal-exit-codes", .value = "LIST",
     .help = "Exit statuses that are never followed by a restart, such as 2,64-78."},
    {"restart-backoff", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "0.5",
     .help = "The first pause in a crash loop. It doubles with each crash, up to 30 seconds."},
    {"cause-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "5",
     .help = "When a rank fails on a lost connection, how long to wait for the rank that "
             "caused it to fail too."},
    {"exit-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "30",
     .help = "How long a rank may take to exit after an uncaught exception, or 0 for no limit."},
    {"kill-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "60",
     .help = "How long to wait for processes that outlast SIGKILL."},
    {"no-gpu-check", .kind = OPTION_SWITCH,
     .help = "Never set this node aside for a GPU fault that NVML reports."},
    {"gpu-check-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1,
     .default_text = "60",
     .help = "Before a start, how long to wait for NVML. A node whose driver takes longer to "
             "answer is set aside."},
    {"show-ranks", .value = "LIST",
     .help = "The local ranks whose output is shown: all, none, or a list such as 0,4-7."},
    {"rank-prefix", .kind = OPTION_SWITCH,
     .help = "Start each line on the console with its rank. Shows all ranks unless --show-ranks "
             "says otherwise."},
    {"stdin-rank", .value = "RANK", .default_text = "0",
     .help = "The local rank that gets standard input, or none."},
    {"console-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "10",
     .help = "At the end, how long to wait for a console that is not being read, before saving the "
             "rest of the output to a file."},
    {"metrics-port", .value = "[HOST:]PORT",
     .help = "Serve this node's Prometheus metrics at /metrics: on loopback, unless HOST names "
             "another of its addresses or is 0.0.0.0."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

const struct option_group common_options = {
    .title = "Longboat's options", .options = common_definitions, .tier = TIER_LONGBOAT};

static const struct option_def recovery_definitions[] = {
    {"state-dir", .kind = OPTION_PATH, .value = "DIR",
     .help = "The checkpoint directory. A script that uses Hugging Face's Trainer or Lightning "
             "then goes on from its last step with no edit. It is also longboat.State's default."},
    {"restart-args", .value = "ARGUMENTS",
     .help = "Arguments that the script gets on restarts only, after its others. They are split as "
             "a shell would, and nothing is expanded."},
    {"restart-window", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1,
     .help = "A restart stops counting against --max-restarts after this long, such as 1h."},
    {"always-restart", .kind = OPTION_SWITCH,
     .help = "Restart even when all ranks have failed twice running with the same error, before "
             "any progress."},
    {"standby", .kind = OPTION_SWITCH,
     .help = "Keep a second Python beside each worker, with its packages imported, to take over at "
             "a restart."},
    {"standby-cuda", .kind = OPTION_SWITCH,
     .help = "The same, with a CUDA context made beforehand. That takes GPU memory."},
    {"stuck-timeout", .kind = OPTION_SECONDS, .value = "SECONDS",
     .help = "After a crash or a hang, kill any worker that is still idle this long after SIGTERM. "
             "Without this option, only workers that wait in a collective are killed early, and "
             "after a hang all that are idle for 3 s. 0 kills none early."},
    {"hang-warning", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "10m",
     .help = "After this long with no progress, print where each rank is, and keep running. 0 "
             "turns this off."},
    {"hang-timeout", .kind = OPTION_SECONDS, .value = "SECONDS",
     .help =
         "Treat the job as hung after this long with no output from any rank, or with no "
         "heartbeat once there has been one. Show its stacks, and restart it or exit with 124."},
    {"startup-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1,
     .help = "The same before an attempt's first heartbeat, or its first output if the "
             "script sends none. Otherwise five times --hang-timeout, and at least 60."},
    {"health-check", .value = "COMMAND",
     .help = "A shell command that this node runs before each start of the workers. If it "
             "fails, the node is set aside and a spare takes over."},
    {"health-check-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .min = 1,
     .default_text = "120", .help = "A health check that takes longer has failed."},
    {"max-node-failures", .kind = OPTION_INTEGER, .value = "N", .default_text = "3",
     .max = MAX_RESTARTS,
     .help = "Set a node aside once it has caused this many failures, if the job can do without "
             "it. 0 turns this off."},
    {0},
};

const struct option_group recovery_options = {
    .title = "Recovery", .options = recovery_definitions, .tier = TIER_LONGBOAT};

/* A dialect may have set its own default for --max-restarts. */
static bool read_restart_budget(struct restart_config *restarts, const struct options *options,
                                struct error *error)
{
    const struct option_value *max = option(options, "max-restarts");
    const struct option_value *window = option(options, "restart-window");
    const struct option_value *always = option(options, "always-restart");
    if (max->source || !restarts->max_restarts)
        restarts->max_restarts = (int)max->number;
    restarts->window = window->number;
    restarts->always = always->number;
    const struct option_value *given = option_is_for_this_job(window) ? window : always;
    if (restarts->max_restarts == 0 && option_is_for_this_job(given) && given->number)
        return fail_invalid(error, "%s needs --max-restarts", given->source);
    if (restarts->max_restarts == 0)
        restarts->window = 0;
    return true;
}

static bool read_lifecycle(struct job_spec *spec, const struct options *options,
                           struct error *error)
{
    struct lifecycle_config *lifecycle = &spec->lifecycle;
    const struct option_value *stuck = option(options, "stuck-timeout");
    spec->standby.with_cuda = option(options, "standby-cuda")->number;
    spec->standby.enabled = option(options, "standby")->number || spec->standby.with_cuda;
    spec->restarts.steady_after = spec->standby.enabled ? STEADY_AFTER_WARM_START : STEADY_AFTER;
    spec->restarts.backoff = option(options, "restart-backoff")->number;
    lifecycle->cause_timeout = option(options, "cause-timeout")->number;
    lifecycle->exit_timeout = option(options, "exit-timeout")->number;
    lifecycle->shutdown_timeout = option(options, "shutdown-timeout")->number;
    lifecycle->kill_timeout = option(options, "kill-timeout")->number;
    lifecycle->stuck_timeout = stuck->text ? stuck->number : NEVER;

    const struct option_value *fatal = option(options, "fatal-exit-codes");
    struct bitset statuses = {0};
    if (fatal->text && !bitset_parse(&statuses, fatal->text, MAX_EXIT_STATUS))
        return option_fail(fatal, error, "exit statuses up to 255, such as 2,64-78");
    spec->restarts.fatal_statuses = bitset_format(spec->arena, &statuses, 0);
    return read_restart_budget(&spec->restarts, options, error);
}

static bool read_health(struct health_config *health, const struct options *options,
                        struct error *error)
{
    const struct option_value *hang = option(options, "hang-timeout");
    const struct option_value *startup = option(options, "startup-timeout");
    const struct option_value *check = option(options, "health-check");
    const struct option_value *check_timeout = option(options, "health-check-timeout");
    const struct option_value *no_gpus = option(options, "no-gpu-check");
    const struct option_value *gpu_timeout = option(options, "gpu-check-timeout");
    millis default_startup = clock_later(hang->number * STARTUP_FACTOR, MIN_STARTUP_TIMEOUT);
    *health = (struct health_config){
        .hang_warning = option(options, "hang-warning")->number,
        .hang_timeout = hang->number,
        .startup_timeout = startup->text && hang->number ? startup->number : default_startup,
        .check = check->text,
        .check_timeout = check_timeout->number,
        .max_node_failures = (int)option(options, "max-node-failures")->number,
        .checks_gpus = !no_gpus->number,
        .gpu_timeout = gpu_timeout->number,
    };
    if (check->text && text_is_blank(check->text))
        return option_fail(check, error, "a shell command");
    if (option_is_for_this_job(check_timeout) && !check->text)
        return fail_invalid(error, "%s needs --health-check", check_timeout->source);
    if (option_is_for_this_job(startup) && !hang->number)
        return fail_invalid(error, "%s needs --hang-timeout", startup->source);
    if (option_is_for_this_job(gpu_timeout) && no_gpus->number)
        return fail_invalid(error, "%s has no effect with %s", gpu_timeout->source,
                            no_gpus->source);
    return true;
}

static bool read_console(struct job_spec *spec, const struct options *options, struct error *error)
{
    struct console_config *console = &spec->console;
    const struct option_value *timeout = option(options, "console-timeout");
    const struct option_value *shown = option(options, "show-ranks");
    const struct option_value *input = option(options, "stdin-rank");
    console->timeout = timeout->number;
    console->pager_timeout = timeout->source ? timeout->number : PAGER_TIMEOUT;
    console->rank_prefix = option(options, "rank-prefix")->number;
    console->ranks_chosen = shown->text || console->rank_prefix;
    console->stdin_rank = -1;

    int last = spec->workers - 1;
    const char *valid = last == 0 ? "0" : arena_printf(spec->arena, "0 to %d", last);
    bool shows_all = !shown->text || text_equal(shown->text, "all");
    const char *list = shows_all ? arena_printf(spec->arena, "0-%d", last) : shown->text;
    if (!text_equal(list, "none") && !bitset_parse(&console->ranks, list, last))
        return option_fail(
            shown, error,
            arena_printf(spec->arena, "all, none or a list of local ranks (%s)", valid));
    if (!text_equal(input->text, "none") &&
        !text_to_int(input->text, 0, last, &console->stdin_rank))
        return option_fail(input, error,
                           arena_printf(spec->arena, "none or a local rank (%s)", valid));
    return true;
}

static bool read_checkpoint_dir(struct job_spec *spec, const struct options *options,
                                struct error *error)
{
    const struct option_value *dir = option(options, "state-dir");
    struct stat status;
    if (!dir->text)
        return true;
    if (strstr(dir->text, "://"))
        return option_fail(dir, error, "a directory of a mounted file system");
    if (text_is_blank(dir->text) || (stat(dir->text, &status) == 0 && !S_ISDIR(status.st_mode)))
        return option_fail(dir, error, "a directory");
    /* The script may change its working directory. */
    spec->checkpoint_dir = path_absolute(spec->arena, dir->text);
    return true;
}

static bool read_restart_args(struct job_spec *spec, const struct options *options,
                              struct error *error)
{
    const struct option_value *given = option(options, "restart-args");
    struct shell_words split = {0};
    if (given->text && (!shell_words_split(spec->arena, given->text, &split) || !split.words.count))
        return option_fail(given, error, "one or more arguments, with every quote closed");
    spec->command.restart_args = split.words;
    return true;
}

/* It must be something that a user can type as the operand of `longboat status`. */
static bool read_name(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *name = option(options, "name");
    spec->job_name = name->text;
    if (name->text &&
        (text_is_blank(name->text) || *name->text == '-' || strlen(name->text) > MAX_NAME_BYTES ||
         !text_equal(name->text, text_printable_line(spec->arena, name->text))))
        return fail_invalid(error,
                            "%s: expected 1 to %d bytes of printable text, with no '-' in front",
                            name->source, MAX_NAME_BYTES);
    return true;
}

static bool read_on_event(struct job_spec *spec, const struct options *options, struct error *error)
{
    const struct option_value *command = option(options, "on-event");
    const struct option_value *timeout = option(options, "on-event-timeout");
    spec->on_event = (struct event_command_config){command->text, timeout->number};
    if (command->text && text_is_blank(command->text))
        return option_fail(command, error, "a shell command");
    if (option_is_for_this_job(timeout) && !command->text)
        return fail_invalid(error, "%s needs --on-event", timeout->source);
    return true;
}

bool common_options_read(struct job_spec *spec, const struct options *options, struct error *error)
{
    spec->dry_run = option(options, "dry-run")->number;
    spec->metrics_endpoint = option(options, "metrics-port")->text;
    if (!read_lifecycle(spec, options, error) || !read_health(&spec->health, options, error) ||
        !read_name(spec, options, error) || !read_on_event(spec, options, error) ||
        !read_restart_args(spec, options, error) || !read_checkpoint_dir(spec, options, error) ||
        !rdzv_read_options(spec, options, error))
        return false;
    return read_console(spec, options, error);
}
