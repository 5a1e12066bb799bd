/* Following a job. Its directory tells of output and of its end, so the controller is asked seldom.
 */
#include "submit/slurm/standing.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/interrupts.h"
#include "submit/slurm/consoles.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum {
    READ_INTERVAL = 100,
    READ_INTERVAL_PER_NODE = 5,
    MAX_READ_INTERVAL = 3000,
    QUIET_SHARE = 20,
    SHORTEST_PAUSE = 500,
    MAX_PAUSE = 30000,
    REMARK_EVERY = 300000,
};

struct follower {
    struct arena arena; /* of one round */
    struct slurm_job job;
    struct consoles consoles;
    struct submission_state progress;

    millis pause, look_at;
    millis stirred_at; /* by output, or by an interrupt */
    int restarts;
    char remark[sizeof(struct error) + 100]; /* the last one */
    millis remark_at;

    int signal; /* that first asked for the job to stop */
    bool wants_kill, has_order_to_give;
};

static void look_soon(struct follower *follower)
{
    follower->pause = SHORTEST_PAUSE;
    follower->look_at = clock_earlier(follower->look_at, clock_now() + SHORTEST_PAUSE);
}

static void remark(struct follower *follower, enum log_level level, const char *words)
{
    if (*words && (!text_equal(words, follower->remark) || clock_now() >= follower->remark_at)) {
        log_message(level, "%s", words);
        follower->remark_at = clock_now() + REMARK_EVERY;
    }
    snprintf(follower->remark, sizeof follower->remark, "%s", words);
}

static void tell_progress(struct follower *follower, const struct sighting *sighting)
{
    const struct submission_state *progress = &follower->progress;
    const char *detail = progress->detail, *words = "";
    if (sighting->restarts > follower->restarts) {
        follower->restarts = sighting->restarts;
        log_info("%s was requeued; its workers resume from their own checkpoints", progress->where);
        look_soon(follower);
    }
    /* A job has no reason to wait until the scheduler has looked at it. */
    if (progress->stage == SUBMISSION_QUEUED && (detail || follower->pause > 4 * SHORTEST_PAUSE))
        words = arena_printf(&follower->arena, "%s waits in the queue%s%s", progress->where,
                             detail ? ": " : "", detail ? detail : "");
    else if (progress->stage == SUBMISSION_RUNNING && detail)
        words = detail;
    remark(follower, LOG_LEVEL_INFO, words);
}

static void look(struct follower *follower)
{
    struct sighting sighting;
    struct error error;
    if (follower->has_order_to_give)
        follower->has_order_to_give =
            !slurm_job_cancel(&follower->job, follower->wants_kill, &error);
    if (!follower->has_order_to_give &&
        standing_find(&follower->job, &sighting, &follower->progress, &error))
        tell_progress(follower, &sighting);
    else if (!interrupts_pending())
        remark(follower, LOG_LEVEL_WARNING,
               arena_printf(&follower->arena, "cannot reach Slurm, and will try again: %s",
                            error.message));
    follower->look_at = clock_now() + follower->pause;
    follower->pause = clock_earlier(follower->pause * 3 / 2, MAX_PAUSE);
}

/* False if the job is to be left to itself. */
static bool take_interrupt(struct follower *follower, int signal)
{
    const char *id = follower->job.ticket.id;
    if (signal == SIGHUP || (signal == SIGINT && follower->wants_kill)) {
        log_warning(
            "no longer following Slurm job %s; 'longboat status %s' shows it, and logs and stop "
            "take that id too",
            follower->job.ticket.number, id);
        return false;
    }
    if (follower->signal && signal != SIGINT)
        return true;
    follower->wants_kill = follower->signal != 0;
    follower->signal = follower->signal ? follower->signal : signal;
    follower->has_order_to_give = true;
    follower->look_at = 0;
    follower->stirred_at = clock_now();
    look_soon(follower);
    log_info(follower->wants_kill ? "killing the job"
                                  : "cancelling the job; Ctrl-C again kills it");
    return true;
}

/* Each round opens every node's files on a file system that all users share, so rounds grow rarer
 * while the job is quiet. */
static millis time_to_next_read(struct follower *follower, bool had_output)
{
    follower->stirred_at = had_output ? clock_now() : follower->stirred_at;
    millis interval = READ_INTERVAL + (clock_now() - follower->stirred_at) / QUIET_SHARE;
    return (had_output ? 0 : clock_earlier(interval, MAX_READ_INTERVAL)) +
           (millis)READ_INTERVAL_PER_NODE * follower->job.nodes;
}

/* Returns the signal that made it leave the job, or 0 once that has ended. */
static int stay_with_job(struct follower *follower)
{
    for (bool has_news;; arena_free(&follower->arena)) {
        bool had_output = consoles_show(&follower->consoles, &has_news);
        if (has_news)
            look_soon(follower);
        if (!standing_by_dir(&follower->job, &follower->progress) &&
            clock_now() >= follower->look_at)
            look(follower);
        if (follower->progress.stage == SUBMISSION_ENDED)
            return 0;
        interrupts_pause(time_to_next_read(follower, had_output));
        int signal = interrupts_take();
        if (signal && !take_interrupt(follower, signal))
            return signal;
    }
}

static int api_status(const struct follower *follower, struct job_record *job_record)
{
    const struct submission_state *progress = &follower->progress;
    bool was_ours = follower->signal && progress->status > STATUS_SIGNAL_BASE;
    if (progress->detail)
        log_message(was_ours ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR, "%s has ended: %s",
                    progress->where, progress->detail);
    job_record_note_end(job_record, progress->status);
    return was_ours ? STATUS_SIGNAL_BASE + follower->signal : progress->status;
}

int slurm_follow(struct submission *submission, struct job_record *job_record)
{
    struct follower follower = {.look_at = NEVER, .stirred_at = clock_now()};
    follower.job = slurm_job_of(&follower.arena, job_record);
    follower.consoles = consoles_open(follower.job.locker.path, follower.job.nodes, STDERR_FILENO);
    log_info("submitted %s as Slurm job %s", submission->job.id, follower.job.ticket.number);
    look_soon(&follower);
    int signal = stay_with_job(&follower);
    consoles_close(&follower.consoles);
    int status = signal ? STATUS_SIGNAL_BASE + signal : api_status(&follower, job_record);
    arena_free(&follower.arena);
    return status;
}
