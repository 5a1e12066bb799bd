#include "submit/follow.h"

#include "base/log.h"
#include "base/text.h"
#include "submit/interrupts.h"

#include <signal.h>
#include <stdio.h>

enum {
    /* The time between polls grows by this fraction of the time since the last change. */
    BACKOFF_DIVISOR = 4,
    NOTICE_INTERVAL = 120000,
};

enum follow_phase {
    FOLLOW_RUNNING,
    FOLLOW_STOPPING,
    FOLLOW_KILLING,
};

struct follower {
    const struct follow_ops *ops;
    void *job;
    struct arena arena; /* of one poll */
    struct submission_state state;
    millis changed_at, polled_at;

    enum follow_phase phase, logged_phase;
    int first_signal;
    int unsent_signal; /* for the back end's `stop`, or 0 */
    int leave_status;  /* set once the job is to be left running */

    char notice[sizeof(struct error) + 100]; /* the last one */
    millis repeat_notice_at;
};

void follower_poll_soon(struct follower *follower)
{
    follower->changed_at = clock_now();
    submit_loop_wake();
}

static millis next_poll_at(const struct follower *follower)
{
    millis quiet = clock_later(follower->polled_at - follower->changed_at, 0);
    return follower->polled_at +
           clock_earlier(follower->ops->min_poll_interval + quiet / BACKOFF_DIVISOR,
                         follower->ops->max_poll_interval);
}

static void take_interrupts(struct follower *follower)
{
    for (int signal; (signal = interrupts_take());) {
        if ((signal == SIGHUP && follower->ops->outlives_terminal) ||
            (signal == SIGINT && follower->phase == FOLLOW_KILLING)) {
            follower->leave_status = STATUS_SIGNAL_BASE + signal;
        } else if (follower->phase == FOLLOW_RUNNING) {
            follower->phase = FOLLOW_STOPPING;
            follower->first_signal = follower->unsent_signal = signal;
        } else if (signal == SIGINT) {
            follower->phase = FOLLOW_KILLING;
            follower->unsent_signal = SIGKILL;
        }
        follower->polled_at = 0;
        follower_poll_soon(follower);
    }
}

static bool send_signal(struct follower *follower, struct error *error)
{
    if (follower->unsent_signal &&
        !follower->ops->stop(follower->job, follower->unsent_signal, error))
        return false;
    follower->unsent_signal = 0;
    return true;
}

void follower_forward_interrupts(struct follower *follower)
{
    take_interrupts(follower);
    send_signal(follower, &(struct error){0});
}

static void log_phase(struct follower *follower)
{
    if (follower->logged_phase < FOLLOW_STOPPING && follower->phase >= FOLLOW_STOPPING)
        log_info("stopping the job; Ctrl-C again kills it");
    if (follower->logged_phase < FOLLOW_KILLING && follower->phase == FOLLOW_KILLING)
        log_info("killing the job");
    follower->logged_phase = follower->phase;
}

static void log_notice(struct follower *follower, enum log_level level, const char *text)
{
    bool is_new = !text_equal(text, follower->notice);
    if (*text && (is_new || clock_now() >= follower->repeat_notice_at)) {
        log_message(level, "%s", text);
        follower->repeat_notice_at = clock_now() + NOTICE_INTERVAL;
    }
    snprintf(follower->notice, sizeof follower->notice, "%s", text);
}

static void poll_job(struct follower *follower)
{
    struct submission_state state = {0};
    struct error error;
    arena_free(&follower->arena);
    bool ok = send_signal(follower, &error) &&
              follower->ops->poll(follower->job, &follower->arena, &state, &error);
    follower->polled_at = clock_now();
    if (ok) {
        follower->state = state;
        if (state.stage != SUBMISSION_ENDED)
            log_notice(follower, LOG_LEVEL_INFO, state.detail ? state.detail : "");
    } else if (interrupts_pending()) {
        return;
    } else if (error.kind == ERROR_UNAVAILABLE) {
        log_notice(follower, LOG_LEVEL_WARNING,
                   arena_printf(&follower->arena, "cannot see the job, and trying again: %s",
                                error.message));
    } else {
        int status = error_report(&error);
        follower->leave_status =
            follower->first_signal ? STATUS_SIGNAL_BASE + follower->first_signal : status;
    }
}

static int report_end(const struct follower *follower, struct job_record *record)
{
    const struct submission_state *state = &follower->state;
    if (state->stage != SUBMISSION_ENDED) {
        log_warning("no longer following the job; 'longboat status %s' shows it, and logs and stop "
                    "take that id too",
                    record->id);
        return follower->leave_status;
    }
    bool was_interrupted = follower->first_signal && state->status == STATUS_STOPPED;
    if (state->detail)
        log_message(was_interrupted ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR, "job %s has ended: %s",
                    record->id, state->detail);
    job_record_set_status(record, state->status);
    return was_interrupted ? STATUS_SIGNAL_BASE + follower->first_signal : state->status;
}

int follow_job(struct submission *submission, struct job_record *record)
{
    struct follower follower = {.ops = submission->back_end->follow, .changed_at = clock_now()};
    follower.job = follower.ops->attach(&follower, submission, record);
    while (follower.state.stage != SUBMISSION_ENDED && !follower.leave_status) {
        if (clock_now() >= next_poll_at(&follower)) {
            poll_job(&follower);
            continue;
        }
        submit_loop_run(next_poll_at(&follower), true);
        take_interrupts(&follower);
        log_phase(&follower);
    }
    follower.ops->detach(follower.job);
    int status = report_end(&follower, record);
    arena_free(&follower.arena);
    return status;
}
