#include "job/common_options.h"

#include "base/text.h"
#include "job/recovery_options.h"

enum {
    PAGER_TIMEOUT = 3600 * 1000
};

static const struct option_def definitions[] = {
    {"python", .kind = OPTION_PATH, .value = "PROGRAM",
     .help = "The Python interpreter for workers. Otherwise PYTHON_EXEC, the one in the "
             "environment that Longboat is installed in, or python3 on PATH."},
    {"dry-run", .kind = OPTION_SWITCH,
     .help = "Print each worker's command and variables, and start nothing."},
    {"fatal-exit-codes", .value = "LIST",
     .help = "Exit statuses that are never followed by a restart, such as 2,64-78."},
    {"restart-backoff", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "0.5",
     .help = "The first pause in a crash loop. It doubles with each crash, up to 30 seconds."},
    {"cause-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "5",
     .help = "When a rank dies of a lost connection, how long to wait for the real cause."},
    {"exit-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "30",
     .help = "How long a rank may take to exit after an uncaught exception, or 0 for no limit."},
    {"kill-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "60",
     .help = "How long to wait for processes that outlast SIGKILL."},
    {"no-gpu-check", .kind = OPTION_SWITCH,
     .help = "Never set this node aside for what NVML reports about the workers' GPUs."},
    {"gpu-check-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "60",
     .help = "Before a start, how long to wait for NVML. A node whose driver takes longer to "
             "answer is set aside."},
    {"show-ranks", .value = "LIST",
     .help = "The local ranks whose output is shown: all, none, or a list such as 0,4-7."},
    {"rank-prefix", .kind = OPTION_SWITCH,
     .help = "Start each line on the console with its rank. Shows all ranks unless --show-ranks "
             "says otherwise."},
    {"stdin-rank", .value = "RANK", .fallback = "0",
     .help = "The local rank that gets standard input, or none."},
    {"console-timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "10",
     .help = "At the end, how long to wait for a console that takes nothing, before saving the "
             "rest of the output to a file."},
    {"metrics-port", .value = "[HOST:]PORT",
     .help = "Serve this node's Prometheus metrics at /metrics: on loopback, unless HOST names "
             "another of its addresses or is 0.0.0.0."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

const struct option_group common_options = {"Longboat's options", definitions, TIER_LONGBOAT};

static bool read_lifecycle(struct job_spec *spec, const struct options *options,
                           struct error *error)
{
    struct lifecycle_config *rules = &spec->lifecycle;
    spec->restarts.max_restarts = (int)option(options, "max-restarts")->number;
    spec->restarts.backoff = option(options, "restart-backoff")->number;
    rules->cause_timeout = option(options, "cause-timeout")->number;
    rules->exit_timeout = option(options, "exit-timeout")->number;
    rules->shutdown_timeout = option(options, "shutdown-timeout")->number;
    rules->kill_timeout = option(options, "kill-timeout")->number;

    const struct option_value *fatal = option(options, "fatal-exit-codes");
    struct bitset statuses = {0};
    if (fatal->text && !bitset_parse(&statuses, fatal->text, MAX_EXIT_STATUS))
        return option_fail(fatal, error, "exit statuses up to 255, such as 2,64-78");
    spec->restarts.fatal_statuses = bitset_format(spec->arena, &statuses, 0);
    return true;
}

static bool read_gpu_check(struct job_spec *spec, const struct options *options,
                           struct error *error)
{
    const struct option_value *off = option(options, "no-gpu-check");
    const struct option_value *timeout = option(options, "gpu-check-timeout");
    spec->health.checks_gpus = !off->number;
    spec->health.gpu_timeout = timeout->number;
    if (timeout->source && off->number)
        return fail_invalid(error, "%s has no effect with %s", timeout->source, off->source);
    return timeout->number > 0 || option_fail(timeout, error, "a time above 0");
}

static const char *local_ranks_text(const struct job_spec *spec)
{
    return spec->workers == 1 ? "0" : arena_printf(spec->arena, "0 to %d", spec->workers - 1);
}

static bool read_shown_ranks(struct job_spec *spec, const struct option_value *shown,
                             struct error *error)
{
    struct console_config *console = &spec->console;
    console->ranks_chosen = shown->text || console->rank_prefix;
    if (text_equal(shown->text, "none"))
        return true;
    const char *list = shown->text;
    if (!list || text_equal(list, "all"))
        list = arena_printf(spec->arena, "0-%d", spec->workers - 1);
    if (bitset_parse(&console->ranks, list, spec->workers - 1))
        return true;
    return option_fail(shown, error,
                       arena_printf(spec->arena, "all, none or a list of local ranks (%s)",
                                    local_ranks_text(spec)));
}

static bool read_stdin_rank(struct job_spec *spec, const struct option_value *rank,
                            struct error *error)
{
    spec->console.stdin_rank = -1;
    if (text_equal(rank->text, "none") ||
        text_to_int(rank->text, 0, spec->workers - 1, &spec->console.stdin_rank))
        return true;
    return option_fail(
        rank, error,
        arena_printf(spec->arena, "none or a local rank (%s)", local_ranks_text(spec)));
}

bool common_options_read(struct job_spec *spec, const struct options *options, struct error *error)
{
    spec->dry_run = option(options, "dry-run")->number;
    spec->metrics_endpoint = option(options, "metrics-port")->text;
    spec->console.rank_prefix = option(options, "rank-prefix")->number;
    const struct option_value *timeout = option(options, "console-timeout");
    spec->console.timeout = timeout->number;
    spec->console.pager_timeout = timeout->source ? timeout->number : PAGER_TIMEOUT;
    return read_lifecycle(spec, options, error) && recovery_options_read(spec, options, error) &&
           read_gpu_check(spec, options, error) && rdzv_read_options(spec, options, error) &&
           read_shown_ranks(spec, option(options, "show-ranks"), error) &&
           read_stdin_rank(spec, option(options, "stdin-rank"), error);
}
