#include "supervise/watch/setback.h"

#include "base/log.h"

#include <inttypes.h>

enum {
    SETBACK_POLL_INTERVAL = 1000,
    /* The first may have been sent before the script loaded its checkpoint. */
    MIN_ARRIVALS = 3,

    /* Far is many steps, or several that took long or were most of all. */
    MANY_STEPS = 100,
    SEVERAL_STEPS = 10,
    LONG_TIME = 60 * 1000,
};

/* A step that goes down still counts as one made, so they then outnumber the last step. */
bool heartbeats_only_rise(const struct heartbeat_summary *beats)
{
    return beats->step >= 0 && beats->steps_made <= (uint64_t)beats->step;
}

/* It counts back at the recent pace, so that a jump from an early heartbeat is left out. */
int64_t heartbeats_first_step(const struct heartbeat_summary *beats)
{
    if (beats->arrival_count < MIN_ARRIVALS)
        return -1;
    uint64_t stride = 0, made;
    for (int i = MIN_ARRIVALS - 1; i < beats->arrival_count; i++) {
        uint64_t gap = (uint64_t)beats->arrivals[i].step - (uint64_t)beats->arrivals[i - 1].step;
        stride = gap > stride ? gap : stride;
    }
    if (__builtin_mul_overflow(stride, beats->arrivals_so_far - 1, &made) ||
        made > beats->steps_made)
        made = beats->steps_made;
    return beats->step - (int64_t)made;
}

bool is_far_back(const struct heartbeat_summary *before, int64_t step)
{
    int64_t lost = before->step - step;
    if (lost < SEVERAL_STEPS)
        return false;
    double step_time = before->steps_made ? (double)(before->last_at - before->first_at) /
                                                (double)before->steps_made
                                          : 0;
    return lost >= MANY_STEPS || lost >= step || (double)lost * step_time >= LONG_TIME;
}

static void warn(const struct setback_watch *watch, int64_t step)
{
    events_add(watch->attempt->supervisor->events, "steps_went_back",
               json_pack("{si sI sI}", "attempt", watch->attempt->generation->number, "from_step",
                         (json_int_t)watch->before.step, "to_step", (json_int_t)step));
    log_warning("training had reached step %" PRId64 ", and has gone back to step %" PRId64
                " after the restart; with longboat.State, or --state-dir for a Trainer or "
                "Lightning, it would go on from where it was",
                watch->before.step, step);
}

/* Returns the attempt's heartbeats. */
static struct heartbeat_summary judge(struct setback_watch *watch)
{
    struct worker_activity activity = attempt_activity(watch->attempt, 0, watch->attempt->started);
    watch->is_blind |=
        activity.has_unnumbered_heartbeats || !heartbeats_only_rise(&activity.latest);
    watch->has_judged |= watch->is_blind || state_service_status(watch->states).dir;
    int64_t step = watch->has_judged ? -1 : heartbeats_first_step(&activity.latest);
    watch->has_judged |= step >= 0;
    if (step >= 0 && is_far_back(&watch->before, step))
        warn(watch, step);
    return activity.latest;
}

static void on_timer(void *context)
{
    judge(context);
    setback_watch_note_heartbeats(context);
}

void setback_watch_note_heartbeats(struct setback_watch *watch)
{
    if (watch->before.count && !watch->has_judged && watch->attempt->started > 0)
        timer_set(watch->timer, clock_now() + SETBACK_POLL_INTERVAL);
}

void setback_watch_end_attempt(struct setback_watch *watch)
{
    timer_set(watch->timer, NEVER);
    struct heartbeat_summary beats = judge(watch);
    if (beats.arrival_count >= MIN_ARRIVALS || beats.step > watch->before.step)
        watch->before = beats;
    watch->has_judged = false;
}

void setback_watch_init(struct setback_watch *watch, uv_loop_t *loop, const struct attempt *attempt,
                        const struct state_service *states)
{
    *watch = (struct setback_watch){
        .attempt = attempt, .states = states, .timer = timer_new(loop, on_timer, watch)};
}

void setback_watch_close(struct setback_watch *watch)
{
    timer_free(watch->timer);
}
