#include "supervise/deferral.h"

#include "base/json.h"
#include "base/log.h"
#include "base/sections.h"
#include "base/signals.h"
#include "supervise/saving.h"
#include "supervise/stopping.h"

enum {
    LOOK_INTERVAL = 10,
    /* For the rename that follows a save, or for the next file of the same checkpoint. */
    SETTLE_TIME = 100,
    /* After this many, the saves are taken for a loop, and the next gap is used at once. */
    MAX_GAPS = 4,
    /* For a worker that was never seen saving, and whose stack cannot be read. */
    UNKNOWN_PATIENCE = 200,
    COLLECTIVE_PATIENCE = 1000,
    /* On a node with very many workers, the rest are judged without their stacks. */
    READING_TIME = 250,
};

struct deferral {
    int local_rank;
    millis began_at;
    millis saving_at; /* when it was last seen saving, or 0 */
    bool is_in_gap;
    int gaps;
    uint64_t position;
    millis moved_at;
};

static void announce(const struct deferrals *deferrals, int local_rank, const char *evidence)
{
    struct attempt *attempt = deferrals->attempt;
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    sections_set_signal_waits(plan->heartbeat, true);
    events_add(attempt->supervisor->events, "signal_deferred",
               json_pack("{si si si so}", "attempt", attempt->generation->number, "rank",
                         plan->rank, "signal", deferrals->signal, "why", json_text(evidence)));
    log_info("%s is saving (%s); its %s waits for that, within %g s (--shutdown-timeout)",
             role_rank_name(&attempt->arena, plan->role_rank), evidence,
             signal_name(deferrals->signal),
             clock_seconds(attempt->supervisor->spec->lifecycle.shutdown_timeout));
}

/* Returns whether the signal still waits. */
static bool review(struct deferrals *deferrals, struct deferral *deferral, struct saving saving)
{
    millis now = clock_now();
    if (saving.answer == SAVING_UNKNOWN)
        return deferral->saving_at || now - deferral->began_at < UNKNOWN_PATIENCE;
    if (saving.answer == SAVING_NO) {
        deferral->is_in_gap = true;
        return deferral->saving_at && deferral->gaps < MAX_GAPS &&
               now - deferral->saving_at < SETTLE_TIME;
    }
    if (!deferral->saving_at)
        announce(deferrals, deferral->local_rank, saving.evidence);
    if (!deferral->saving_at || saving.position != deferral->position)
        deferral->moved_at = now;
    deferral->position = saving.position;
    deferral->saving_at = now;
    deferral->gaps += deferral->is_in_gap;
    deferral->is_in_gap = false;
    return !deferrals->has_lost_peer || !saving.in_collective ||
           now - deferral->moved_at < COLLECTIVE_PATIENCE;
}

static void release(struct deferrals *deferrals, int local_rank, const struct process_list *tree)
{
    struct attempt *attempt = deferrals->attempt;
    struct bitset one = {0};
    bitset_add(&one, local_rank);
    bitset_subtract(&deferrals->ranks, &one);
    stopping_survey_again(attempt, local_rank, tree);
    stuck_watch_add(deferrals->stuck, local_rank);
    stopping_request_one(attempt, local_rank, deferrals->signal);
    sections_set_signal_waits(attempt->plan->workers[local_rank].heartbeat, false);
}

static void look(void *context)
{
    struct deferrals *deferrals = context;
    struct attempt *attempt = deferrals->attempt;
    if (attempt->killing)
        return;
    struct arena arena = {0};
    millis began = clock_now();
    struct process_list tree = attempt_processes(attempt, &arena);
    for (int i = deferrals->count - 1; i >= 0; i--) {
        struct deferral *deferral = &deferrals->items[i];
        if (review(deferrals, deferral, saving_look(attempt, &tree, deferral->local_rank, true)))
            continue;
        release(deferrals, deferral->local_rank, &tree);
        *deferral = deferrals->items[--deferrals->count];
    }
    arena_free(&arena);
    /* The loop gets at least as much time as the looks take. */
    millis now = clock_now();
    timer_set(deferrals->timer,
              deferrals->count > 0 ? now + clock_later(LOOK_INTERVAL, now - began) : NEVER);
}

void deferrals_begin(struct deferrals *deferrals, int signal, bool is_after_crash)
{
    struct attempt *attempt = deferrals->attempt;
    millis began = clock_now();
    if (!deferrals->items)
        deferrals->items =
            arena_alloc(&attempt->arena, (size_t)attempt->started, sizeof *deferrals->items);
    deferrals->signal = signal;
    deferrals->has_lost_peer = is_after_crash || attempt->has_failure || attempt->remote_failure;
    for (int i = 0; i < attempt->started; i++) {
        /* A server saves from a thread of its own, and a worker that has been signalled saves for
         * that reason. */
        if (!attempt_is_running(attempt, i) || attempt->ends[i].is_helper ||
            attempt->ends[i].sent_signal)
            continue;
        struct deferral deferral = {.local_rank = i, .began_at = clock_now()};
        bool reads_stacks = clock_now() - began < READING_TIME;
        if (!review(deferrals, &deferral, saving_look(attempt, &attempt->at_stop, i, reads_stacks)))
            continue;
        deferrals->items[deferrals->count++] = deferral;
        bitset_add(&deferrals->ranks, i);
        /* However it ends from now on, it was being stopped. */
        attempt->ends[i].sent_signal = signal;
    }
    timer_set(deferrals->timer, deferrals->count > 0 ? clock_now() + LOOK_INTERVAL : NEVER);
}

void deferrals_end(struct deferrals *deferrals)
{
    deferrals->items = NULL;
    deferrals->count = 0;
    deferrals->ranks = (struct bitset){0};
    timer_set(deferrals->timer, NEVER);
}

void deferrals_init(struct deferrals *deferrals, struct attempt *attempt, struct stuck_watch *stuck)
{
    *deferrals = (struct deferrals){.attempt = attempt,
                                    .stuck = stuck,
                                    .timer = timer_new(attempt->supervisor->loop, look, deferrals)};
}

void deferrals_close(struct deferrals *deferrals)
{
    timer_free(deferrals->timer);
}
