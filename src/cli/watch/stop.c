/* `longboat stop`: ends a job on all its nodes. */
#include "base/log.h"
#include "cli/watch/deadline.h"
#include "cli/watch/event_reader.h"
#include "cli/watch/format.h"
#include "cli/watch/resolve.h"
#include "cli/watch/submitted.h"
#include "job/secrets.h"

static const struct option_def definitions[] = {
    {"now", .kind = OPTION_SWITCH, .help = "Kill the workers at once, with no time to clean up."},
    {"timeout", .kind = OPTION_SECONDS, .value = "SECONDS", .fallback = "120",
     .help = "How long to wait for the job to end. After that the status is 124, and the job "
             "goes on stopping."},
    {"help", .letter = 'h', .kind = OPTION_SWITCH, .help = "Show this help."},
    {0},
};

static const struct option_group group = {
    .title = "Options", .options = definitions, .tier = TIER_NATIVE};

static bool wait_for_end(struct job *job, struct poll_deadline *deadline, bool kills,
                         struct error *error)
{
    const char *hint = kills ? "" : "; 'longboat stop --now' kills the workers";
    do {
        struct arena arena = {0};
        const char *awaited = describe_wait(&arena, job_query_status(job, &arena, error));
        if (job->is_running && poll_deadline_should_log(deadline))
            log_info("waiting for %s%s", awaited, hint);
        error_set(error, ERROR_TIMED_OUT, "job %s has not ended in time, and waits for %s%s",
                  job->name, awaited, hint);
        arena_free(&arena);
    } while (job->is_running && poll_deadline_sleep(deadline));
    return !job->is_running;
}

/* Fails if the stop itself has failed the job, as when a last save is missing. */
static bool check_clean_end(struct job *job, struct error *error)
{
    struct event_reader events = {0};
    const struct job_history *history = event_reader_update(&events, job, error);
    bool has_failed = history && history->status == STATUS_INTERNAL && history->error;
    if (has_failed)
        error_set(error, ERROR_FAILED, "%s", text_printable_line(job->arena, history->error));
    event_reader_free(&events);
    return !has_failed;
}

static int run(struct invocation *invocation)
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
    if (!wait_for_end(&job, &deadline, kills, &error))
        return error_report(&error);
    job_wait_for_launchers(&job);
    if (!kills && !check_clean_end(&job, &error))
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
    .options = (const struct option_group *const[]){&group, &token_options, NULL},
    .run = run,
    .run_submitted = submitted_stop,
};
