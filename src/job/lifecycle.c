#include "job/lifecycle.h"

#include "base/error.h"

#include <signal.h>

enum {
    EXPLAIN_AFTER = 2000,
    /* A `tee` behind a worker ends by itself once it has written all out. SIGTERM would cut it. */
    LINGER_TIME = 200,
    STRAY_GRACE = 2000,
    /* An attempt that lasted this long was no part of a crash loop. */
    STEADY_AFTER = 30000,
    LONGEST_BACKOFF = 30000,
};

static const struct orders NOTHING;

static void enter(struct lifecycle *lifecycle, enum phase phase, millis now, millis duration)
{
    bool may_be_long = phase == PHASE_WINDING_DOWN || phase == PHASE_SEEKING_CAUSE ||
                       phase == PHASE_STOPPING || phase == PHASE_KILLING;
    lifecycle->phase = phase;
    lifecycle->deadline = duration == NEVER ? NEVER : now + duration;
    lifecycle->explain_at = may_be_long && duration > EXPLAIN_AFTER ? now + EXPLAIN_AFTER : NEVER;
}

/* The first reason to end the job stands. */
static void settle(struct lifecycle *lifecycle, enum outcome outcome, int status)
{
    if (lifecycle->outcome == OUTCOME_OPEN) {
        lifecycle->outcome = outcome;
        lifecycle->status = status;
    }
}

static struct orders start(struct lifecycle *lifecycle, millis now)
{
    enter(lifecycle, PHASE_RUNNING, now, NEVER);
    lifecycle->started_at = now;
    return (struct orders){.start = true};
}

static struct orders restart(struct lifecycle *lifecycle, millis now)
{
    lifecycle->restarts++;
    return start(lifecycle, now);
}

static struct orders stop(struct lifecycle *lifecycle, int signal, millis now)
{
    enter(lifecycle, PHASE_STOPPING, now, lifecycle->rules->shutdown_timeout);
    return (struct orders){.signal_workers = signal};
}

static struct orders kill_all(struct lifecycle *lifecycle, millis now)
{
    enter(lifecycle, PHASE_KILLING, now, lifecycle->rules->kill_timeout);
    return (struct orders){.kill = true};
}

static struct orders judge(struct lifecycle *lifecycle, millis now)
{
    enter(lifecycle, PHASE_JUDGING, now, NEVER);
    return (struct orders){.judge = true};
}

static struct orders finish(struct lifecycle *lifecycle, millis now)
{
    enter(lifecycle, PHASE_DONE, now, NEVER);
    return NOTHING;
}

static bool workers_are_unsignalled(const struct lifecycle *lifecycle)
{
    return lifecycle->phase < PHASE_STOPPING;
}

/* Ends the job without any more grace. */
static struct orders cut_short(struct lifecycle *lifecycle, millis now)
{
    if (lifecycle->phase < PHASE_KILLING)
        return kill_all(lifecycle, now);
    return lifecycle->phase == PHASE_BACKING_OFF ? finish(lifecycle, now) : NOTHING;
}

static struct orders on_deadline(struct lifecycle *lifecycle, millis now)
{
    switch (lifecycle->phase) {
    case PHASE_WINDING_DOWN:
    case PHASE_SEEKING_CAUSE:
        return stop(lifecycle, SIGTERM, now);
    case PHASE_LINGERING:
        enter(lifecycle, PHASE_CLEARING, now,
              clock_earlier(STRAY_GRACE, lifecycle->rules->shutdown_timeout));
        return (struct orders){.signal_strays = true};
    case PHASE_STOPPING:
    case PHASE_CLEARING:
        return kill_all(lifecycle, now);
    case PHASE_KILLING: /* a survivor may still hold its GPU, so nothing is started on top of it */
        settle(lifecycle, OUTCOME_UNKILLABLE, STATUS_INTERNAL);
        return judge(lifecycle, now);
    case PHASE_BACKING_OFF:
        return restart(lifecycle, now);
    case PHASE_RUNNING:
    case PHASE_JUDGING:
    case PHASE_DONE:
        break;
    }
    return NOTHING;
}

static struct orders on_time(struct lifecycle *lifecycle, millis now)
{
    if (now >= lifecycle->deadline)
        return on_deadline(lifecycle, now);
    struct orders orders = {.kill = lifecycle->phase == PHASE_KILLING,
                            .explain = now >= lifecycle->explain_at};
    if (orders.explain)
        lifecycle->explain_at = NEVER;
    return orders;
}

static struct orders on_remains(struct lifecycle *lifecycle, enum remains remains, millis now)
{
    if (lifecycle->phase >= PHASE_JUDGING)
        return NOTHING;
    if (remains == REMAINS_NONE)
        return judge(lifecycle, now);
    if (workers_are_unsignalled(lifecycle) ||
        (lifecycle->phase == PHASE_STOPPING && remains == REMAINS_STRAYS))
        enter(lifecycle, PHASE_LINGERING, now, LINGER_TIME);
    return NOTHING;
}

static struct orders wind_down(struct lifecycle *lifecycle, millis now)
{
    if (lifecycle->phase == PHASE_RUNNING) {
        lifecycle->trained = true;
        enter(lifecycle, PHASE_WINDING_DOWN, now, lifecycle->rules->helper_timeout);
    }
    return NOTHING;
}

static struct orders on_signal(struct lifecycle *lifecycle, int signal, millis now)
{
    bool impatient = lifecycle->stop_signal && signal == SIGINT;
    if (!lifecycle->stop_signal)
        lifecycle->stop_signal = signal;
    settle(lifecycle, OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + signal);
    if (impatient || lifecycle->phase == PHASE_BACKING_OFF)
        return cut_short(lifecycle, now);
    /* These were meant for the launcher alone, and could have every worker dump core. */
    bool own = signal == SIGABRT || signal == SIGALRM || signal == SIGXCPU;
    int passed_on = own ? SIGTERM : signal;
    if (workers_are_unsignalled(lifecycle))
        return stop(lifecycle, passed_on, now);
    /* Schedulers repeat their signal, and a repeat could interrupt the checkpoint it asked for. */
    bool news = lifecycle->phase == PHASE_STOPPING && passed_on != lifecycle->passed_signal;
    return (struct orders){.signal_workers = news ? passed_on : 0};
}

static millis next_backoff(struct lifecycle *lifecycle, millis now)
{
    if (now - lifecycle->started_at >= STEADY_AFTER)
        lifecycle->crashes_in_a_row = 0;
    if (lifecycle->crashes_in_a_row++ == 0)
        return 0;
    millis pause = lifecycle->rules->restart_backoff;
    for (int crash = 2; crash < lifecycle->crashes_in_a_row && pause && pause < LONGEST_BACKOFF;
         crash++)
        pause = clock_earlier(pause * 2, LONGEST_BACKOFF);
    return pause;
}

static struct orders on_verdict(struct lifecycle *lifecycle, int status, millis now)
{
    if (status == 0)
        settle(lifecycle, OUTCOME_SUCCEEDED, 0);
    else if (lifecycle->restarts >= lifecycle->rules->max_restarts || lifecycle->trained)
        settle(lifecycle, OUTCOME_FAILED, status);
    else if (bitset_has(&lifecycle->rules->fatal_statuses, status))
        settle(lifecycle, OUTCOME_FATAL_STATUS, status);
    if (lifecycle->outcome != OUTCOME_OPEN)
        return finish(lifecycle, now);
    lifecycle->backoff = next_backoff(lifecycle, now);
    enter(lifecycle, PHASE_BACKING_OFF, now, lifecycle->backoff);
    return NOTHING;
}

static void resume(struct lifecycle *lifecycle, millis now)
{
    millis pause = lifecycle->suspended_at == NEVER ? 0 : now - lifecycle->suspended_at;
    if (lifecycle->deadline != NEVER)
        lifecycle->deadline += pause;
    if (lifecycle->explain_at != NEVER)
        lifecycle->explain_at += pause;
    lifecycle->suspended_at = NEVER;
}

static millis next_wake_up(const struct lifecycle *lifecycle, millis now)
{
    /* Killing goes round after round, since what is killed may have forked meanwhile. */
    if (lifecycle->phase == PHASE_KILLING)
        return now;
    return lifecycle->suspended_at == NEVER
               ? clock_earlier(lifecycle->deadline, lifecycle->explain_at)
               : NEVER;
}

static struct orders react(struct lifecycle *lifecycle, struct input input, millis now)
{
    switch (input.kind) {
    case INPUT_TIME:
        return on_time(lifecycle, now);
    case INPUT_FAILURE:
        return workers_are_unsignalled(lifecycle) ? stop(lifecycle, SIGTERM, now) : NOTHING;
    case INPUT_VICTIM:
        if (lifecycle->phase == PHASE_RUNNING)
            enter(lifecycle, PHASE_SEEKING_CAUSE, now, lifecycle->rules->cause_timeout);
        return NOTHING;
    case INPUT_TRAINERS_DONE:
        return wind_down(lifecycle, now);
    case INPUT_REMAINS:
        return on_remains(lifecycle, (enum remains)input.value, now);
    case INPUT_SIGNAL:
        return on_signal(lifecycle, input.value, now);
    case INPUT_SUSPEND:
        lifecycle->suspended_at = clock_earlier(lifecycle->suspended_at, now);
        return NOTHING;
    case INPUT_RESUME:
        return NOTHING;
    case INPUT_ABANDONED:
        settle(lifecycle, OUTCOME_SIGNALLED, STATUS_SIGNAL_BASE + SIGKILL);
        return cut_short(lifecycle, now);
    case INPUT_START_FAILED:
        settle(lifecycle, OUTCOME_START_FAILED, input.value);
        return cut_short(lifecycle, now);
    case INPUT_VERDICT:
        return lifecycle->phase == PHASE_JUDGING ? on_verdict(lifecycle, input.value, now)
                                                 : NOTHING;
    }
    return NOTHING;
}

struct orders lifecycle_begin(struct lifecycle *lifecycle, const struct lifecycle_rules *rules,
                              millis now)
{
    *lifecycle = (struct lifecycle){.rules = rules, .wake_at = NEVER, .suspended_at = NEVER};
    return start(lifecycle, now);
}

struct orders lifecycle_step(struct lifecycle *lifecycle, struct input input, millis now)
{
    if (input.kind == INPUT_RESUME || input.kind == INPUT_SIGNAL || input.kind == INPUT_ABANDONED)
        resume(lifecycle, now);
    struct orders orders = react(lifecycle, input, now);
    if (orders.signal_workers)
        lifecycle->passed_signal = orders.signal_workers;
    lifecycle->wake_at = next_wake_up(lifecycle, now);
    return orders;
}
