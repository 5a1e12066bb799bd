/* `logs`, `stop`, `restart` and `stacks` of a submitted job. */
#include "base/log.h"
#include "base/text.h"
#include "cli/watch/deadline.h"
#include "cli/watch/format.h"
#include "cli/watch/submitted.h"

#include <poll.h>
#include <signal.h>

enum {
    SHORTEST_PAUSE = 50,
    MAX_PAUSE = 5000,
    /* From a node's start to its launcher's, unless the user is waiting for output anyway. */
    LAUNCHER_PATIENCE = 15000,
    /* In a long wait that is five minutes, in which a controller can be restarted. */
    MAX_FAILED_LOOKS = 60,
};

static bool look(struct submitted *job, struct error *error)
{
    job->failed_looks = submitted_refresh(job, error) ? 0 : job->failed_looks + 1;
    if (job->failed_looks == 1)
        log_warning("cannot see the job, and trying again: %s", error->message);
    return job->failed_looks < MAX_FAILED_LOOKS;
}

/* Each look costs the cluster's controller something, so they grow rarer. */
static bool look_again(struct submitted *job, const struct poll_deadline *vigil,
                       struct error *error)
{
    millis pause = clock_earlier(SHORTEST_PAUSE + (clock_now() - vigil->started_at) / 4, MAX_PAUSE);
    poll(NULL, 0, (int)clock_later(clock_earlier(pause, vigil->expires_at - clock_now()), 0));
    return look(job, error);
}

/* Its output is the last line of each rank. */
static bool has_launcher(struct submitted *job, struct subprocess_result *result,
                         struct error *error)
{
    return submitted_call(job, "logs", (const char *const[]){"--tail=1", NULL}, result, error) ||
           result->status == STATUS_TIMED_OUT;
}

/* Until a launcher answers, or the job has ended. */
static bool await_launcher(struct submitted *job, bool through_queue, struct error *error)
{
    struct poll_deadline vigil = poll_deadline_start(through_queue ? INT32_MAX : LAUNCHER_PATIENCE);
    while (job->state.stage != SUBMISSION_ENDED &&
           !has_launcher(job, &(struct subprocess_result){0}, error)) {
        if (clock_now() >= vigil.expires_at ||
            (job->state.stage == SUBMISSION_QUEUED && !through_queue))
            return false;
        if (poll_deadline_should_log(&vigil))
            log_info("waiting for the launchers of job %s, which is %s", job->job_record.id,
                     submitted_state_text(job));
        if (!look_again(job, &vigil, error))
            return false;
    }
    return true;
}

/* Hosts that share no directory each have only their own ranks' logs. */
static void turn_to_rank(struct submitted *job, const struct option_value *rank)
{
    const char *const options[] = {"--tail=1", option_value_as_word(job->arena, rank), NULL};
    struct submission_state *progress = &job->state;
    struct poll_deadline vigil = poll_deadline_start(INT32_MAX);
    for (; progress->other_places > 0 && progress->place <= progress->other_places;
         progress->place++) {
        if (submitted_call(job, "logs", options, &(struct subprocess_result){0},
                           &(struct error){0}))
            return;
        if (poll_deadline_should_log(&vigil))
            log_info("looking for rank %s on the job's hosts", rank->text);
    }
    progress->place = 0;
}

/* The consoles cover all nodes, and workers that had no log, but cannot be taken apart by rank. */
static int logs_of_ended(struct submitted *job, const struct options *options)
{
    struct subprocess_result probe = {0};
    struct error error;
    if (option(options, "rank")->source)
        turn_to_rank(job, option(options, "rank"));
    bool has_files = has_launcher(job, &probe, &error);
    bool is_picky = option(options, "rank")->source || option(options, "tail")->source;
    if (has_files && (is_picky || (probe.output_length > 0 && text_is_blank(probe.errors))))
        return submitted_pass_on(job, "logs", options);
    if (is_picky || probe.output_length > 0)
        log_warning("not all ranks' logs are within reach, so this is all that the nodes showed");
    if (job->back_end->replay(&job->job_record, &error))
        return 0;
    return has_files ? submitted_pass_on(job, "logs", options) : error_report(&error);
}

/* Slurm and Kubernetes end what follows the logs together with the job that it runs in. */
static int logs_of_running(struct submitted *job, const struct options *options)
{
    int status = submitted_pass_on(job, "logs", options);
    if (status != STATUS_SIGNAL_BASE + SIGTERM && status != STATUS_SIGNAL_BASE + SIGKILL)
        return status;
    log_info(
        "the cluster has stopped the node that was followed; 'longboat logs %s' shows what is kept "
        "of the rest",
        job->job_record.id);
    return 0;
}

int submitted_logs(struct invocation *invocation, struct submitted *job)
{
    const struct options *options = &invocation->options;
    bool follows = option(options, "follow")->number;
    struct error error;
    if (job->state.stage == SUBMISSION_QUEUED && !follows) {
        /* It may have run before it was queued again. */
        job->back_end->replay(&job->job_record, &error);
        log_info("job %s is %s; -f waits for it", job->job_record.id, submitted_state_text(job));
        return 0;
    }
    if (!await_launcher(job, follows, &error)) {
        job->back_end->replay(&job->job_record, &(struct error){0});
        return error_report(&error);
    }
    return job->state.stage == SUBMISSION_ENDED ? logs_of_ended(job, options)
                                                : logs_of_running(job, options);
}

static bool is_not_over(const struct submitted *job, struct error *error)
{
    return job->state.stage != SUBMISSION_ENDED ||
           fail_invalid(error, "job %s has %s", job->job_record.id, submitted_state_text(job));
}

static bool await_end(struct submitted *job, struct poll_deadline *vigil, const char *hint,
                      struct error *error)
{
    if (!look(job, error))
        return false;
    while (job->state.stage != SUBMISSION_ENDED) {
        if (clock_now() >= vigil->expires_at)
            return fail(error, ERROR_TIMED_OUT, "job %s has not ended in time%s",
                        job->job_record.id, hint);
        if (poll_deadline_should_log(vigil))
            log_info("waiting for job %s to end%s", job->job_record.id, hint);
        if (!look_again(job, vigil, error))
            return false;
    }
    return true;
}

int submitted_stop(struct invocation *invocation, struct submitted *job)
{
    bool is_killed = option(&invocation->options, "now")->number;
    struct poll_deadline vigil =
        poll_deadline_start(option(&invocation->options, "timeout")->number);
    struct error error;
    if (!is_not_over(job, &error) || !job->back_end->cancel(&job->job_record, is_killed, &error) ||
        !await_end(job, &vigil, is_killed ? "" : "; 'longboat stop --now' kills the workers",
                   &error))
        return error_report(&error);
    log_info("job %s has ended, after %s", job->job_record.id,
             format_duration(job->arena, clock_seconds(clock_now() - vigil.started_at)));
    return 0;
}

static int pass_to_running(struct submitted *job, const char *name, const struct options *options)
{
    struct error error;
    return await_launcher(job, false, &error) && is_not_over(job, &error)
               ? submitted_pass_on(job, name, options)
               : error_report(&error);
}

int submitted_restart(struct invocation *invocation, struct submitted *job)
{
    return pass_to_running(job, "restart", &invocation->options);
}

int submitted_stacks(struct invocation *invocation, struct submitted *job)
{
    return pass_to_running(job, "stacks", &invocation->options);
}
