/* Making sure that the latest generation has stopped, where its nodes could not be heard to say so:
 * because they were lost, or because the generation was another coordinator's. */
#include "rendezvous/coordinator/state.h"

enum {
    /* With nothing to fear from them, nodes still get this part of a time-out to come back. */
    COURTESY_SHARE = 3,
    /* A node that has been waiting for a coordinator finds a new one within this time. */
    RETURN_TIME = 2500,
};

void seat_fence(struct coordinator *coordinator, struct seat *seat, millis until)
{
    coordinator->round.fenced += !seat->fenced_until;
    seat->fenced_until = until;
    sweep_by(coordinator, until);
}

void seat_unfence(struct coordinator *coordinator, struct seat *seat)
{
    coordinator->round.fenced -= seat->fenced_until != 0;
    seat->fenced_until = 0;
}

static void recall(struct coordinator *coordinator, const struct history *history, millis now)
{
    const struct coordinator_setup *setup = &coordinator->setup;
    struct round *round = &coordinator->round;
    millis wait = coordinator->terms.node_timeout / (setup->leases_are_out ? COURTESY_SHARE : 1);
    /* The first may have come late, and the others be just behind it. */
    millis until =
        clock_later(coordinator->born_at + wait + 1, now + clock_earlier(wait, RETURN_TIME));
    coordinator->generation = history->generation;
    round_reset(coordinator, history->nodes);
    round->recalled = true;
    for (int rank = 0; rank < round->size; rank++) {
        struct seat *seat = &round->seats[rank];
        seat->name = arena_printf(&round->arena, "node %d", rank);
        seat->lost = true;
        if (rank != history->host_rank || !setup->host_is_dead)
            seat_fence(coordinator, seat, until);
    }
}

bool recall_is_owed(const struct coordinator *coordinator)
{
    return !coordinator->has_planned && coordinator->round.size == 0 &&
           coordinator->setup.has_record && !coordinator->setup.leases_are_out;
}

void recall_history(struct coordinator *coordinator, struct peer *peer, millis now)
{
    struct history *history = &peer->hello.history;
    struct round *round = &coordinator->round;
    peer->is_veteran = history->node_rank >= 0 && (!coordinator->has_planned ||
                                                   history->generation == coordinator->generation);
    if (coordinator->has_planned)
        return;
    if (recall_is_owed(coordinator))
        recall(coordinator, &coordinator->setup.record, now);
    if (history->generation < 0)
        return;
    if (history->generation > coordinator->generation ||
        (history->generation == coordinator->generation && round->size == 0))
        recall(coordinator, history, now);
    coordinator->has_run = true;
    round->recalled_running |= history->generation == coordinator->generation && history->running;
    if (history->restarts > coordinator->count.restarts)
        coordinator->count.restarts = history->restarts;
}

void recall_welcome_back(struct coordinator *coordinator, const struct peer *peer)
{
    const struct history *history = &peer->hello.history;
    if (history->generation != coordinator->generation || history->node_rank < 0 ||
        history->node_rank >= coordinator->round.size)
        return;
    struct seat *seat = &coordinator->round.seats[history->node_rank];
    seat->lost = false;
    seat_unfence(coordinator, seat);
}

millis recall_due_at(const struct coordinator *coordinator)
{
    const struct terms *terms = &coordinator->terms;
    if (coordinator->stage != STAGE_GATHERING || !coordinator->round.recalled ||
        coordinator->round.fenced > 0)
        return NEVER;
    bool needs_spare = !is_elastic(coordinator) && coordinator->admitted < terms->max_nodes;
    return needs_spare ? coordinator->born_at + RETURN_TIME : 0;
}

void recall_settle(struct coordinator *coordinator, millis now)
{
    struct round *round = &coordinator->round;
    if (coordinator->has_run)
        notices_tell_all(coordinator, arena_printf(&coordinator->scratch,
                                                   "a new coordinator carries on after generation "
                                                   "%d, with the nodes that were waiting for one",
                                                   coordinator->generation));
    for (int rank = 0; rank < round->size && round->recalled_running; rank++) {
        if (!round->seats[rank].lost)
            continue;
        struct change loss = {CHANGE_LOSS, now, STATUS_INTERNAL,
                              arena_printf(&coordinator->scratch,
                                           "node %d was lost along with the coordinator", rank)};
        rule_on_loss(coordinator, &loss, now);
        break;
    }
    round->recalled = false;
}
