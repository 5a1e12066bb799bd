#include "job/lifecycle.h"

#include <signal.h>

enum {
    EXPLAIN_AFTER = 2000,
    /* A `tee` behind a worker ends by itself once it has written all out. SIGTERM would cut it. */
    LINGER_TIME = 200,
    STRAY_GRACE = 2000,
    /* A save shows no progress while the disk syncs it. */
    SHORTEST_SAVE_STALL = 5000,
    TIME_TO_EXIT_AFTER_SAVE = 1000,
};

static const struct lifecycle_actions NOTHING;

static void enter(struct lifecycle *lifecycle, enum phase phase, millis now, millis duration)
{
    bool may_be_long = phase == PHASE_WINDING_DOWN || phase == PHASE_SEEKING_CAUSE ||
                       phase == PHASE_STOPPING || phase == PHASE_KILLING;
    lifecycle->phase = phase;
    lifecycle->deadline = duration == NEVER ? NEVER : now + duration;
    lifecycle->explain_at = may_be_long && duration > EXPLAIN_AFTER ? now + EXPLAIN_AFTER : NEVER;
}

static millis save_stalls_at(const struct lifecycle *lifecycle)
{
    millis patience = clock_later(lifecycle->rules->shutdown_timeout, SHORTEST_SAVE_STALL);
    return lifecycle->saving_at == NEVER ? 0 : lifecycle->saving_at + patience;
}

static struct lifecycle_actions stop(struct lifecycle *lifecycle, int signal, millis now)
{
    enter(lifecycle, PHASE_STOPPING, now, lifecycle->rules->shutdown_timeout);
    lifecycle->grace_end = lifecycle->deadline;
    lifecycle->deadline = clock_later(lifecycle->grace_end, save_stalls_at(lifecycle));
    if (lifecycle->saving_at != NEVER)
        lifecycle->saving_at = now;
    return (struct lifecycle_actions){.signal_workers = signal};
}

static void on_save(struct lifecycle *lifecycle, bool is_done, millis now)
{
    bool was_saving = lifecycle->saving_at != NEVER;
    millis spent = was_saving ? now - lifecycle->saving_at : 0;
    lifecycle->saving_at = is_done ? NEVER : now;
    if (lifecycle->phase != PHASE_STOPPING || (is_done && !was_saving))
        return;
    lifecycle->grace_end += spent;
    lifecycle->deadline = clock_later(lifecycle->grace_end, is_done ? now + TIME_TO_EXIT_AFTER_SAVE
                                                                    : save_stalls_at(lifecycle));
}

static struct lifecycle_actions kill_all(struct lifecycle *lifecycle, millis now)
{
    enter(lifecycle, PHASE_KILLING, now, lifecycle->rules->kill_timeout);
    return (struct lifecycle_actions){.kill = true};
}

static struct lifecycle_actions judge(struct lifecycle *lifecycle, bool give_up, millis now)
{
    enter(lifecycle, PHASE_OVER, now, NEVER);
    return (struct lifecycle_actions){.judge = true, .give_up = give_up};
}

static struct lifecycle_actions on_deadline(struct lifecycle *lifecycle, millis now)
{
    switch (lifecycle->phase) {
    case PHASE_WINDING_DOWN:
    case PHASE_SEEKING_CAUSE:
        return stop(lifecycle, SIGTERM, now);
    case PHASE_LINGERING:
        enter(lifecycle, PHASE_CLEARING, now,
              clock_earlier(STRAY_GRACE, lifecycle->rules->shutdown_timeout));
        return (struct lifecycle_actions){.signal_strays = true};
    case PHASE_STOPPING:
    case PHASE_CLEARING:
        return kill_all(lifecycle, now);
    case PHASE_KILLING:
        return judge(lifecycle, true, now);
    case PHASE_RUNNING:
    case PHASE_OVER:
        break;
    }
    return NOTHING;
}

static struct lifecycle_actions on_time(struct lifecycle *lifecycle, millis now)
{
    if (now >= lifecycle->deadline)
        return on_deadline(lifecycle, now);
    struct lifecycle_actions orders = {.kill = lifecycle->phase == PHASE_KILLING,
                                       .explain = now >= lifecycle->explain_at};
    if (orders.explain)
        lifecycle->explain_at = NEVER;
    return orders;
}

static struct lifecycle_actions on_remains(struct lifecycle *lifecycle, enum leftovers remains,
                                           millis now)
{
    if (lifecycle->phase == PHASE_OVER)
        return NOTHING;
    if (remains == LEFTOVERS_NONE)
        return judge(lifecycle, false, now);
    if (!lifecycle_has_signalled(lifecycle) ||
        (lifecycle->phase == PHASE_STOPPING && remains == LEFTOVERS_RUNNING))
        enter(lifecycle, PHASE_LINGERING, now, LINGER_TIME);
    return NOTHING;
}

static struct lifecycle_actions on_signal(struct lifecycle *lifecycle, int signal, millis now)
{
    /* These were meant for the launcher alone, and could have every worker dump core. */
    bool own = signal == SIGABRT || signal == SIGALRM || signal == SIGXCPU;
    int passed_on = own ? SIGTERM : signal;
    if (!lifecycle_has_signalled(lifecycle))
        return stop(lifecycle, passed_on, now);
    /* Schedulers repeat their signal, and a repeat could interrupt the checkpoint it asked for. */
    bool news = lifecycle->phase == PHASE_STOPPING && passed_on != lifecycle->passed_signal;
    return (struct lifecycle_actions){.signal_workers = news ? passed_on : 0};
}

static void resume(struct lifecycle *lifecycle, millis now)
{
    millis pause = lifecycle->suspended_at == NEVER ? 0 : now - lifecycle->suspended_at;
    if (lifecycle->deadline != NEVER)
        lifecycle->deadline += pause;
    lifecycle->grace_end += pause;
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

static struct lifecycle_actions react(struct lifecycle *lifecycle, struct input input, millis now)
{
    switch (input.kind) {
    case INPUT_TIME:
        return on_time(lifecycle, now);
    case INPUT_FAILURE:
        return lifecycle_has_signalled(lifecycle) ? NOTHING : stop(lifecycle, SIGTERM, now);
    case INPUT_VICTIM:
        if (lifecycle->phase == PHASE_RUNNING)
            enter(lifecycle, PHASE_SEEKING_CAUSE, now, lifecycle->rules->cause_timeout);
        return NOTHING;
    case INPUT_TRAINERS_DONE:
        if (lifecycle->phase == PHASE_RUNNING)
            enter(lifecycle, PHASE_WINDING_DOWN, now, lifecycle->rules->helper_timeout);
        return NOTHING;
    case INPUT_SAVING:
    case INPUT_SAVED:
        on_save(lifecycle, input.kind == INPUT_SAVED, now);
        return NOTHING;
    case INPUT_LEFTOVERS:
        return on_remains(lifecycle, (enum leftovers)input.value, now);
    case INPUT_SIGNAL:
        return on_signal(lifecycle, input.value, now);
    case INPUT_SUSPEND:
        lifecycle->suspended_at = clock_earlier(lifecycle->suspended_at, now);
        return NOTHING;
    case INPUT_RESUME:
        return NOTHING;
    case INPUT_KILL:
        return lifecycle->phase < PHASE_KILLING ? kill_all(lifecycle, now) : NOTHING;
    }
    return NOTHING;
}

void lifecycle_init(struct lifecycle *lifecycle, const struct lifecycle_config *rules)
{
    *lifecycle = (struct lifecycle){
        .rules = rules, .saving_at = NEVER, .wake_at = NEVER, .suspended_at = NEVER};
    enter(lifecycle, PHASE_OVER, 0, NEVER);
}

void lifecycle_begin(struct lifecycle *lifecycle)
{
    enter(lifecycle, PHASE_RUNNING, 0, NEVER);
    lifecycle->passed_signal = 0;
    lifecycle->saving_at = NEVER;
}

struct lifecycle_actions lifecycle_step(struct lifecycle *lifecycle, struct input input, millis now)
{
    /* Stopping wakes the workers, and other nodes may be waiting for it. */
    if (input.kind != INPUT_SUSPEND && input.kind != INPUT_TIME && input.kind != INPUT_LEFTOVERS &&
        input.kind != INPUT_SAVING && input.kind != INPUT_SAVED)
        resume(lifecycle, now);
    struct lifecycle_actions orders = react(lifecycle, input, now);
    if (orders.signal_workers)
        lifecycle->passed_signal = orders.signal_workers;
    lifecycle->wake_at = next_wake_up(lifecycle, now);
    return orders;
}
