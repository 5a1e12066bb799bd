/* Setting aside nodes that fail their checks, or that keep causing failures. */
#include "rendezvous/coordinator/state.h"

#include "base/text.h"

#include <stdlib.h>

enum {
    /* A job with no restart left would end at once, but a spare may be starting just now. */
    WAIT_FOR_SPARE = 10000
};

void fitness_take_word(struct coordinator *coordinator, struct peer *peer, const char *reason,
                       millis now)
{
    if (peer->standing != PEER_ADMITTED || peer->quarantine_reason)
        return;
    peer->quarantine_reason = xstrdup(reason);
    if (!peer->seat)
        fitness_set_aside(coordinator, peer, now);
    else if (coordinator->stage != STAGE_RUNNING)
        rule_again(coordinator, NULL, NULL, now);
    else if (peer->seat->awaited)
        running_lose_unfit(coordinator, peer, now);
}

static bool can_do_without(const struct coordinator *coordinator, const struct peer *peer)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        if (peer->hello.counts.of[role] > 0 && coordinator->nodes_with.of[role] == 1)
            return false;
    int others = 0;
    for (int i = 0; i < coordinator->peer_count; i++) {
        const struct peer *other = coordinator->peers[i];
        others += other != peer && other->standing == PEER_ADMITTED && !other->quarantine_reason &&
                  !other->farewell.outcome;
    }
    return others >= coordinator->config.min_nodes;
}

void fitness_blame(struct coordinator *coordinator, int node_rank)
{
    int limit = coordinator->config.max_node_failures;
    struct peer *peer = node_rank >= 0 && node_rank < coordinator->round.size
                            ? coordinator->round.seats[node_rank].peer
                            : NULL;
    if (!peer || !limit || ++peer->failures < limit || peer->quarantine_reason ||
        !can_do_without(coordinator, peer))
        return;
    peer->quarantine_reason = xstrdup(
        arena_printf(&coordinator->scratch, "it has caused %d failure%s (--max-node-failures)",
                     peer->failures, plural(peer->failures)));
    /* With the culprit gone, there is no crash loop to slow down. */
    coordinator->count.crashes_in_a_row = 0;
    coordinator->not_before = 0;
}

static bool waits_for_replacements(const struct coordinator *coordinator)
{
    const struct job_config *terms = &coordinator->config;
    return is_elastic(coordinator) || terms->replaceable || terms->restarts.max_restarts > 0;
}

/* A new coordinator may hear from a node that was set aside before it hears from any other. */
static bool has_nobody_left(const struct coordinator *coordinator)
{
    return coordinator->admitted == 0 && coordinator->has_planned;
}

void fitness_set_aside(struct coordinator *coordinator, struct peer *peer, millis now)
{
    struct message notice = {.kind = MESSAGE_NOTICE,
                             .value = 1,
                             .text = arena_printf(&coordinator->scratch, "%s is set aside: %s",
                                                  peer_name(coordinator, peer),
                                                  peer->quarantine_reason)};
    peer_send(coordinator, peer,
              &(struct message){.kind = MESSAGE_QUARANTINE, .text = peer->quarantine_reason});
    peer_withdraw(coordinator, peer, PARTING_DISMISSED, now);
    peer->standing = PEER_SET_ASIDE;
    peer->is_veteran = false;
    coordinator->set_aside++;
    notices_report(coordinator, &notice);
    for (int i = 0; i < coordinator->peer_count; i++)
        if (coordinator->peers[i]->standing == PEER_ADMITTED)
            peer_send(coordinator, coordinator->peers[i], &notice);
    if (!has_nobody_left(coordinator) && waits_for_replacements(coordinator))
        return;
    free(coordinator->shortage);
    coordinator->shortage =
        xstrdup(coordinator->config.node_timeout
                    ? notice.text
                    : arena_printf(&coordinator->scratch, "this node is unfit: %s",
                                   peer->quarantine_reason));
    coordinator->short_since = now;
}

millis fitness_gives_up_at(const struct coordinator *coordinator)
{
    if (!coordinator->shortage || coordinator->stage != STAGE_GATHERING ||
        seating_has_enough(coordinator))
        return NEVER;
    return coordinator->short_since +
           (coordinator->config.node_timeout && !has_nobody_left(coordinator) ? WAIT_FOR_SPARE : 0);
}
