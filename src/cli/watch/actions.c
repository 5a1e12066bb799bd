/* `longboat stop` and `longboat restart`. Each sends an action to a job, and then polls the job's
 * status until that has taken effect. */
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"

struct latest_generation {
    int number; /* or -1 */
    bool has_begun_everywhere;
    bool runs_somewhere;
};

/* `reply` may be NULL. */
static struct latest_generation find_latest_generation(const struct status_reply *reply)
{
    struct latest_generation latest = {.number = -1};
    int begun = 0;
    for (int i = 0; reply && i < reply->node_count; i++) {
        const struct node_status *node = &reply->nodes[i];
        if (node->generation > latest.number) {
            latest = (struct latest_generation){.number = node->generation};
            begun = 0;
        }
        if (node->generation < latest.number || node->rank_count == 0)
            continue;
        begun += node->state != RUN_STARTING;
        latest.runs_somewhere |= node->state != RUN_STOPPING;
        latest.has_begun_everywhere = begun >= node->nodes;
    }
    return latest;
}

/* What the job still waits for, such as "ranks 0-3 to exit". `reply` may be NULL. */
static const char *describe_wait(struct arena *arena, const struct status_reply *reply)
{
    if (!reply)
        return "the job to answer";
    struct strlist stopping = {0};
    const char *why = NULL;
    for (int i = 0; i < reply->node_count; i++) {
        const struct node_status *node = &reply->nodes[i];
        bool is_stopping = node->state == RUN_STOPPING || node->state == RUN_SUSPENDED;
        for (int j = 0; is_stopping && j < node->rank_count; j++)
            if (node->ranks[j].state != RANK_EXITED)
                strlist_add(arena, &stopping, arena_printf(arena, "%d", node->ranks[j].rank));
        if (!why && node->state == RUN_WAITING)
            why = node->why;
    }
    if (stopping.count > 0)
        return arena_printf(arena, "%s to exit", format_ranks(arena, &stopping));
    if (reply->missing.count > 0)
        return arena_printf(arena, "%s to answer",
                            text_printable_line(arena, reply->missing.items[0]));
    return why ? arena_printf(arena, "its nodes (%s)", text_printable_line(arena, why))
               : "its nodes";
}

/* Until the job has ended. With `generation`, also until a later one has begun on all nodes, and
 * that is then its number. */
static bool wait_for_effect(struct job *job, struct poll_deadline *deadline, int *generation,
                            const char *hint, struct error *error)
{
    do {
        struct arena arena = {0};
        const struct status_reply *reply = job_query_status(job, &arena, error);
        struct latest_generation latest = find_latest_generation(reply);
        const char *awaited = describe_wait(&arena, reply);
        bool has_begun = generation && latest.number > *generation && latest.has_begun_everywhere;
        if (!has_begun && job->is_running && poll_deadline_should_log(deadline))
            log_info("waiting for %s%s", awaited, hint);
        error_set(error, ERROR_TIMED_OUT, "job %s has not %s in time, and waits for %s%s",
                  job->name, generation ? "restarted" : "ended", awaited, hint);
        arena_free(&arena);
        if (has_begun) {
            *generation = latest.number;
            return true;
        }
    } while (job->is_running && poll_deadline_sleep(deadline));
    if (job->is_running)
        return false;
    job_wait_for_launchers(job);
    return true;
}

static const struct option_def stop_definitions[] = {
    {"now", .kind = OPTION_SWITCH, .help = "Kill the workers at once, with no time to clean up."},
    {"timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "120",
     .help = "How long to wait for the job to end. After that the status is 124, and the job "
             "goes on stopping."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group stop_group = {
    .title = "Options", .options = stop_definitions, .tier = TIER_NATIVE};

/* Fails if the stop itself has failed the job, as when a last save is missing. */
static bool check_clean_end(struct job *job, struct error *error)
{
    const struct job_history *history = job_read_history(job, false, job->arena, error);
    if (history && history->status == STATUS_INTERNAL && history->error)
        return fail(error, ERROR_FAILED, "%s", text_printable_line(job->arena, history->error));
    return true;
}

static int run_stop(struct invocation *invocation)
{
    struct job job;
    struct error error;
    bool kills = option(&invocation->options, "now")->number;
    if (!job_resolve(invocation, JOB_RUNNING, &job, &error))
        return error_report(&error);
    struct poll_deadline deadline =
        poll_deadline_start(option(&invocation->options, "timeout")->number);
    /* It may end before it has acknowledged the action. */
    if (!job_send_action(&job, kills ? CONTROL_KILL : CONTROL_STOP, &error) && job.is_running)
        return error_report(&error);
    const char *hint = kills ? "" : "; 'longboat stop --now' kills the workers";
    if (!wait_for_effect(&job, &deadline, NULL, hint, &error) ||
        (!kills && !check_clean_end(&job, &error)))
        return error_report(&error);
    log_info("job %s has ended, after %s", job.name,
             format_duration(invocation->arena, clock_seconds(clock_now() - deadline.started_at)));
    return 0;
}

const struct cli_command stop_command = {
    .name = "stop",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "Stop a job on all its nodes",
    .description = "The workers get SIGTERM and their --shutdown-timeout, and this waits until the "
                   "job has ended. " JOB_OPERAND_HELP ".",
    .options = (const struct option_group *const[]){&stop_group, &token_options, NULL},
    .run = run_stop,
    .run_submitted = submitted_stop,
};

static const struct option_def restart_definitions[] = {
    {"force", .kind = OPTION_SWITCH,
     .help = "Restart even if the parameter servers have updates that no save has."},
    {"no-wait", .kind = OPTION_SWITCH,
     .help = "Return as soon as the job has accepted the request."},
    {"timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .default_text = "600",
     .help = "How long to wait for the next generation. After that the status is 124, and the "
             "job goes on restarting."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group restart_group = {
    .title = "Options", .options = restart_definitions, .tier = TIER_NATIVE};

/* A short script may have run again, and finished, between two queries. */
static bool find_in_history(struct job *job, int old, int *next, struct error *error)
{
    const struct job_history *history = job_read_history(job, false, job->arena, error);
    const struct generation_record *last = history_last_generation(history);
    int status = history ? history->status : -1;
    *next = last ? last->number : -1;
    if (*next > old && status <= 0)
        return true;
    return fail_with_status(error, status > 0 && status < 256 ? status : STATUS_INTERNAL,
                            *next > old ? "job %s started again, and has ended: %s"
                                        : "job %s has ended, and not started again: %s",
                            job->name, job_state_text(job->arena, job));
}

/* A node that has not answered may have a server with unsaved updates. */
static bool may_drop_updates(const struct status_reply *reply)
{
    for (int i = 0; i < reply->node_count; i++)
        if (reply->nodes[i].restart_drops_updates ||
            (reply->nodes[i].has_servers && reply->missing.count > 0))
            return true;
    return false;
}

/* Gives the number of the generation that runs. */
static bool check_restartable(struct job *job, bool is_forced, int *number, struct error *error)
{
    const struct status_reply *reply = job_query_status(job, job->arena, error);
    if (!reply)
        return false;
    struct latest_generation latest = find_latest_generation(reply);
    *number = latest.number;
    if (!latest.runs_somewhere)
        return fail_invalid(error,
                            "job %s has no workers to restart just now; 'longboat status' says why",
                            job->name);
    if (!is_forced && may_drop_updates(reply))
        return fail_invalid(error,
                            "job %s has updates to its tables that no save has, and a restart "
                            "would drop them; give --force to restart all the same",
                            job->name);
    return true;
}

static int run_restart(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct job job;
    struct error error;
    int old;
    if (!job_resolve(invocation, JOB_RUNNING, &job, &error) ||
        !check_restartable(&job, option(options, "force")->number, &old, &error))
        return error_report(&error);
    struct poll_deadline deadline = poll_deadline_start(option(options, "timeout")->number);
    if (!job_send_action(&job, CONTROL_RESTART, &error))
        return error_report(&error);
    if (option(options, "no-wait")->number)
        return 0;
    int next = old;
    if (!wait_for_effect(&job, &deadline, &next, "", &error) ||
        (next == old && !find_in_history(&job, old, &next, &error)))
        return error_report(&error);
    log_info(
        "generation %d has started, after %s; 'longboat status' shows whether it keeps running",
        next, format_duration(invocation->arena, clock_seconds(clock_now() - deadline.started_at)));
    return 0;
}

const struct cli_command restart_command = {
    .name = "restart",
    .operands = "[JOB]",
    .takes_options_anywhere = true,
    .summary = "Start a job's workers again",
    .description =
        "They are stopped on all nodes and read their script anew, which with --standby "
        "takes only a moment. This uses up none of the job's --max-restarts. " JOB_OPERAND_HELP ".",
    .options = (const struct option_group *const[]){&restart_group, &token_options, NULL},
    .run = run_restart,
    .run_submitted = submitted_restart,
};
