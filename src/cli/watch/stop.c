/* `longboat stop`: ends a job on all its nodes. */
#include "base/log.h"
#include "cli/watch/deadline.h"
#include "cli/watch/format.h"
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

static const struct option_group group = {"Options", definitions, TIER_NATIVE};

static bool await_end(struct job *job, struct poll_deadline *vigil, bool is_killed,
                      struct error *error)
{
    const char *hint = is_killed ? "" : "; 'longboat stop --now' kills the workers";
    for (bool in_time = true; in_time;) {
        struct arena arena = {0};
        json_t *reply = job_query(job, QUERY_STATUS, NULL, error);
        const char *awaited = vigil_describe(&arena, reply);
        if (job->is_running && poll_deadline_should_log(vigil))
            log_info("waiting for %s%s", awaited, hint);
        in_time = job->is_running && poll_deadline_sleep(vigil);
        error_set(error, ERROR_TIMED_OUT, "job %s has not ended in time, and waits for %s%s",
                  job->name, awaited, hint);
        json_decref(reply);
        arena_free(&arena);
    }
    return !job->is_running;
}

static int run(struct invocation *invocation)
{
    struct job job;
    struct error error;
    bool is_killed = option(&invocation->options, "now")->number;
    if (!job_resolve(invocation, JOB_RUNNING, &job, &error))
        return error_report(&error);
    struct poll_deadline vigil =
        poll_deadline_start(option(&invocation->options, "timeout")->number);
    /* It may end before it has said that it will. */
    if ((!job_send_action(&job, is_killed ? CONTROL_KILL : CONTROL_STOP, &error) &&
         job.is_running) ||
        !await_end(&job, &vigil, is_killed, &error))
        return error_report(&error);
    job_wait_for_launchers(&job);
    json_t *history = job_history(&job, &error);
    bool has_failed = !is_killed && json_get_int(history, "status") == STATUS_INTERNAL &&
                      json_is_string(json_object_get(history, "error"));
    if (has_failed) /* as when a last save is missing */
        error_set(&error, ERROR_FAILED, "%s", words_member(invocation->arena, history, "error"));
    json_decref(history);
    if (has_failed)
        return error_report(&error);
    log_info("job %s has ended, after %s", job.name,
             format_duration(invocation->arena, clock_seconds(clock_now() - vigil.began)));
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
