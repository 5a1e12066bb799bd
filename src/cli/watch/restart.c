/* `longboat restart`: starts a job's workers again, as a new generation. */
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"

static const struct option_def definitions[] = {
    {"force", .kind = OPTION_SWITCH,
     .help = "Restart even if the parameter servers have updates that no save has."},
    {"no-wait", .kind = OPTION_SWITCH,
     .help = "Return as soon as the job has accepted the request."},
    {"timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "600",
     .help = "How long to wait for the next generation. After that the status is 124, and the "
             "job goes on restarting."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {
    .title = "Options", .options = definitions, .tier = TIER_NATIVE};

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

/* A short script may have run again, and finished, between two queries. */
static bool find_in_history(struct job *job, int old, int *next, struct error *error)
{
    struct event_reader events = {0};
    job_wait_for_launchers(job);
    const struct job_history *history = event_reader_update(&events, job, error);
    const struct generation_record *last = history_last_generation(history);
    int status = history ? history->status : -1;
    *next = last ? last->number : -1;
    event_reader_free(&events);
    if (*next > old && status <= 0)
        return true;
    return fail_with_status(error, status > 0 && status < 256 ? status : STATUS_INTERNAL,
                            *next > old ? "job %s started again, and has ended: %s"
                                        : "job %s has ended, and not started again: %s",
                            job->name, job_state_text(job->arena, job));
}

static bool wait_for_generation(struct job *job, struct poll_deadline *deadline, int old, int *next,
                                struct error *error)
{
    do {
        struct arena arena = {0};
        const struct status_reply *reply = job_query_status(job, &arena, error);
        struct latest_generation latest = find_latest_generation(reply);
        const char *awaited = describe_wait(&arena, reply);
        bool has_begun = latest.number > old && latest.has_begun_everywhere;
        if (!has_begun && job->is_running && poll_deadline_should_log(deadline))
            log_info("waiting for %s", awaited);
        error_set(error, ERROR_TIMED_OUT, "job %s has not restarted in time, and waits for %s",
                  job->name, awaited);
        arena_free(&arena);
        *next = latest.number;
        if (has_begun)
            return true;
    } while (job->is_running && poll_deadline_sleep(deadline));
    if (job->is_running)
        return false;
    return find_in_history(job, old, next, error);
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

static int run(struct invocation *invocation)
{
    const struct options *options = &invocation->options;
    struct job job;
    struct error error;
    int old, next;
    if (!job_resolve(invocation, JOB_RUNNING, &job, &error) ||
        !check_restartable(&job, option(options, "force")->number, &old, &error))
        return error_report(&error);
    struct poll_deadline deadline = poll_deadline_start(option(options, "timeout")->number);
    if (!job_send_action(&job, CONTROL_RESTART, &error))
        return error_report(&error);
    if (option(options, "no-wait")->number)
        return 0;
    if (!wait_for_generation(&job, &deadline, old, &next, &error))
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
    .options = (const struct option_group *const[]){&group, &token_options, NULL},
    .run = run,
    .run_submitted = submitted_restart,
};
