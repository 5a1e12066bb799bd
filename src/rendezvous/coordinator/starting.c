/* From a generation's plan to its start. */
#include "rendezvous/coordinator/state.h"

#include "base/text.h"
#include <stdlib.h>

enum {
    PAUSE_AFTER_BLOCK = 1000
};

static struct seat *seat_at(struct round *round, const char *address)
{
    for (int rank = 0; rank < round->size; rank++)
        if (text_equal(round->seats[rank].address, address))
            return &round->seats[rank];
    return NULL;
}

void starting_take_check(struct coordinator *coordinator, struct seat *seat,
                         const struct message *message)
{
    struct round *round = &coordinator->round;
    struct endpoint target;
    if (!seat_answer(coordinator, seat) || round->blocked ||
        !endpoint_parse(&coordinator->scratch, message->blocked, &target))
        return;
    struct seat *owner = seat_at(round, target.host);
    round->blocked_ends[0] = seat;
    round->blocked_ends[1] = owner;
    round->blocked = arena_printf(
        &round->arena,
        "%s cannot reach port %d on %s: %s; check that address and the firewalls between them, "
        "or choose open ports with --port-range",
        seat->name, target.port, owner ? owner->name : target.host, message->text);
}

/* The later of the two ends to have joined, if the job has run without it or, at a second try, can.
 */
static struct peer *end_to_dismiss(const struct coordinator *coordinator)
{
    bool can_spare_one =
        coordinator->was_blocked && coordinator->admitted > coordinator->config.min_nodes;
    struct peer *latest = NULL;
    for (size_t i = 0; i < COUNT_OF(coordinator->round.blocked_ends); i++) {
        const struct seat *end = coordinator->round.blocked_ends[i];
        if (end && (!end->peer->is_veteran || can_spare_one) && !end->peer->hosts &&
            (!latest || end->peer->arrival > latest->arrival))
            latest = end->peer;
    }
    return latest;
}

/* Both ends have answered since, so neither was simply lost. */
static void rule_on_block(struct coordinator *coordinator, millis now)
{
    struct decision blocked = {OUTCOME_PORT_BLOCKED, STATUS_USAGE};
    const char *text = coordinator->round.blocked;
    struct peer *dismissed = end_to_dismiss(coordinator);
    if (!coordinator->has_run) {
        rule_end(coordinator, blocked, text, now);
        return;
    }
    rule_again(coordinator, text, NULL, now);
    coordinator->was_blocked = !dismissed;
    if (dismissed)
        peer_dismiss(coordinator, dismissed, blocked, text, now);
    else
        coordinator->not_before = now + PAUSE_AFTER_BLOCK;
}

static void start(struct coordinator *coordinator, millis now)
{
    struct round *round = &coordinator->round;
    seats_await(coordinator, STAGE_RUNNING);
    coordinator->has_run = true;
    coordinator->was_blocked = false;
    free(coordinator->shortage);
    coordinator->shortage = NULL;
    coordinator->needed = round->totals;
    coordinator->notice_at = NEVER;
    coordinator->sweep_at = coordinator->config.node_timeout ? coordinator->sweep_at : NEVER;
    round->started_at = now;
    for (int i = 0; i < coordinator->peer_count; i++) {
        struct peer *peer = coordinator->peers[i];
        peer->is_veteran = peer->seat != NULL;
        peer->has_worked |= peer->is_veteran;
    }
    send_to_seats(coordinator, NULL, &(struct message){.kind = MESSAGE_START});
    notices_report(coordinator,
                   &(struct message){.kind = MESSAGE_NOTICE,
                                     .text = arena_printf(&coordinator->scratch,
                                                          "generation %d starts on %d node%s",
                                                          coordinator->generation, round->size,
                                                          plural(round->size))});
}

void starting_advance(struct coordinator *coordinator, millis now)
{
    if (coordinator->round.awaited > 0)
        return;
    if (coordinator->stage == STAGE_CHECKING) {
        /* No worker may meet a listener that was only there for the check. */
        seats_await(coordinator, STAGE_RELEASING);
        send_to_seats(coordinator, NULL, &(struct message){.kind = MESSAGE_RELEASE});
    } else if (coordinator->stage == STAGE_RELEASING) {
        (coordinator->round.blocked ? rule_on_block : start)(coordinator, now);
    }
}
