/* Nodes that are out of touch: those that were lost, and those of an earlier coordinator. No
 * generation is planned while their workers may be running, and the job does not end for lack of
 * nodes while they may come back. */
#include "rendezvous/coordinator/state.h"

#include "base/text.h"

#include <stdlib.h>

enum {
    /* With nothing to fear from them, nodes still get this part of a time-out to come back. */
    COURTESY_SHARE = 3,
    /* A node that has been waiting for a coordinator finds a new one within this time. */
    RETURN_TIME = 2500,
};

/* Copies the texts. */
static void add_absent(struct coordinator *coordinator, struct absent_node node, const char *name)
{
    if (coordinator->absent_count == coordinator->absent_capacity) {
        coordinator->absent_capacity = coordinator->absent_capacity * 2 + 4;
        coordinator->absent =
            xrealloc(coordinator->absent, (size_t)coordinator->absent_capacity * sizeof node);
    }
    node.name = xstrdup(name);
    node.beacon.address = xstrdup(node.beacon.address ? node.beacon.address : "");
    coordinator->absent[coordinator->absent_count++] = node;
    coordinator->fenced += node.fenced_until != 0;
    sweep_by(coordinator, node.fenced_until ? node.fenced_until : node.expected_until);
}

/* The last takes its place, so a loop that removes must go backwards. */
static void remove_absent(struct coordinator *coordinator, struct absent_node *node)
{
    struct absent_node removed = *node;
    *node = coordinator->absent[--coordinator->absent_count];
    coordinator->fenced -= removed.fenced_until != 0;
    free(removed.name);
    free((char *)removed.beacon.address);
}

void absent_free(struct coordinator *coordinator)
{
    for (int i = coordinator->absent_count - 1; i >= 0; i--)
        remove_absent(coordinator, &coordinator->absent[i]);
    free(coordinator->absent);
}

/* A node that cannot reach etcd never gives up. */
static millis search_ends_at(const struct coordinator *coordinator, millis lost_at)
{
    return coordinator->setup.elected
               ? NEVER
               : lost_at + coordinator->config.node_timeout + coordinator->node_patience;
}

static void probe(struct coordinator *coordinator, struct absent_node *node, millis until)
{
    const struct coordinator_setup *setup = &coordinator->setup;
    if (!node->is_probed && node->beacon.port && setup->effects->look_for)
        setup->effects->look_for(setup->context, &node->beacon, until);
    node->is_probed = true;
}

void absent_note_loss(struct coordinator *coordinator, const struct peer *peer,
                      enum parting parting, bool was_running, millis now)
{
    millis timeout = coordinator->config.node_timeout;
    bool may_return = parting != PARTING_DISMISSED && !peer->farewell.outcome;
    /* A closed connection does not prove that the node is dead, and its lease may still be good. */
    struct absent_node node = {
        .beacon = {peer->hello.identity, peer->hello.address, peer->hello.liveness_port},
        .rank = -1,
        .fenced_until =
            was_running && peer->heard_at + timeout > now ? peer->heard_at + timeout : 0,
        .expected_until = may_return ? search_ends_at(coordinator, now) : 0};
    if (!node.fenced_until && (!may_return || coordinator->absent_count >= MAX_NODES)) {
        coordinator->unlisted_until = clock_later(coordinator->unlisted_until, node.expected_until);
        return;
    }
    add_absent(coordinator, node, peer_name(coordinator, peer));
    if (peer->seat && parting != PARTING_SILENT)
        probe(coordinator, &coordinator->absent[coordinator->absent_count - 1], now + timeout);
}

/* Its place in the latest generation, by what it said in its hello; or NULL. */
static struct seat *former_seat(const struct coordinator *coordinator, const struct peer *peer)
{
    const struct last_generation *history = &peer->hello.last;
    if (history->generation != coordinator->generation || history->node_rank < 0 ||
        history->node_rank >= coordinator->round.size)
        return NULL;
    struct seat *seat = &coordinator->round.seats[history->node_rank];
    /* An earlier job at this address may have had a generation of the same number. */
    return !coordinator->has_planned || seat->identity == peer->hello.identity ? seat : NULL;
}

void absent_note_return(struct coordinator *coordinator, const struct peer *peer, millis now)
{
    const struct hello *hello = &peer->hello;
    struct seat *seat = former_seat(coordinator, peer);
    if (seat)
        seat->lost = false;
    if (seat && seat->due_back)
        seat->loss.kind = CHANGE_NONE;
    for (int i = coordinator->absent_count - 1; i >= 0; i--) {
        struct absent_node *node = &coordinator->absent[i];
        bool is_back = node->rank < 0 ? node->beacon.identity == hello->identity
                                      : seat && node->rank == hello->last.node_rank;
        bool is_on_same_machine = text_equal(node->beacon.address, hello->address);
        if (is_back ? peer->ready || !node->fenced_until
                    : is_on_same_machine && node->beacon.port == hello->liveness_port)
            remove_absent(coordinator, node);
        else if (is_back)
            node->expected_until = 0;
        else if (is_on_same_machine) /* which is in reach, so a refusal is no partition's */
            probe(coordinator, node, clock_later(node->fenced_until, now));
    }
}

void absent_note_death(struct coordinator *coordinator, int64_t identity)
{
    for (int i = coordinator->absent_count - 1; i >= 0; i--)
        if (coordinator->absent[i].rank < 0 && coordinator->absent[i].beacon.identity == identity)
            remove_absent(coordinator, &coordinator->absent[i]);
    for (int rank = 0; rank < coordinator->round.size; rank++)
        if (coordinator->round.seats[rank].identity == identity)
            coordinator->round.seats[rank].due_back = 0;
}

void absent_expire(struct coordinator *coordinator, millis now)
{
    for (int i = coordinator->absent_count - 1; i >= 0; i--) {
        struct absent_node *node = &coordinator->absent[i];
        if (node->fenced_until && now >= node->fenced_until) {
            node->fenced_until = 0;
            coordinator->fenced--;
        }
        if (!node->fenced_until && now >= node->expected_until)
            remove_absent(coordinator, node);
        else
            sweep_by(coordinator, node->fenced_until ? node->fenced_until : node->expected_until);
    }
}

millis absent_expected_until(const struct coordinator *coordinator)
{
    if (coordinator->absent_count > 0)
        return NEVER;
    /* Nothing tells which nodes an earlier coordinator had lost. */
    return clock_later(
        coordinator->unlisted_until,
        coordinator->has_predecessor ? search_ends_at(coordinator, coordinator->born_at) : 0);
}

void recall_take_holders(struct coordinator *coordinator, const struct lease_holders *holders,
                         millis now)
{
    coordinator->earlier_holders = holders ? HOLDERS_KNOWN : HOLDERS_MISSING;
    if (!holders || coordinator->has_planned)
        return;
    coordinator->has_predecessor = true;
    for (int i = 0; i < holders->count; i++)
        add_absent(
            coordinator,
            (struct absent_node){.beacon = holders->beacons[i],
                                 .rank = -1,
                                 .fenced_until = coordinator->born_at + holders->node_timeout + 1},
            arena_printf(&coordinator->scratch, "the last coordinator's node at %s",
                         holders->beacons[i].address));
    for (int i = 0; i < coordinator->peer_count; i++)
        if (is_node(coordinator->peers[i]))
            absent_note_return(coordinator, coordinator->peers[i], now);
}

/* With no record, the nodes that have come may all have missed the last generation. A job that is
 * full lacks none of its nodes, and a new one that is not has its last call. */
millis recall_uncertain_until(const struct coordinator *coordinator)
{
    bool may_lack_nodes =
        coordinator->has_run && coordinator->admitted < coordinator->config.max_nodes;
    if (coordinator->has_planned || coordinator->earlier_holders == HOLDERS_KNOWN ||
        (coordinator->earlier_holders == HOLDERS_MISSING && !may_lack_nodes))
        return 0;
    return coordinator->born_at + 1 +
           clock_later(coordinator->config.node_timeout, coordinator->earlier_timeout);
}

static void recall(struct coordinator *coordinator, const struct last_generation *history,
                   millis now)
{
    const struct coordinator_setup *setup = &coordinator->setup;
    struct round *round = &coordinator->round;
    millis timeout =
        history->node_timeout ? history->node_timeout : coordinator->config.node_timeout;
    /* An etcd that has lost its record has lost its leases too, and before their time. */
    millis wait = setup->has_record && setup->leases_are_out ? timeout / COURTESY_SHARE : timeout;
    /* The first may have come late, and the others be just behind it. */
    millis until =
        clock_later(coordinator->born_at + wait + 1, now + clock_earlier(wait, RETURN_TIME));
    for (int i = coordinator->absent_count - 1; i >= 0; i--)
        if (coordinator->absent[i].rank >= 0)
            remove_absent(coordinator, &coordinator->absent[i]);
    coordinator->generation = history->generation;
    round_reset(coordinator, history->nodes);
    round->recalled = true;
    for (int rank = 0; rank < round->size; rank++) {
        struct seat *seat = &round->seats[rank];
        seat->name = arena_printf(&round->arena, "node %d", rank);
        seat->lost = true;
        if (rank != history->host_rank || !setup->host_is_dead)
            add_absent(coordinator, (struct absent_node){.rank = rank, .fenced_until = until},
                       seat->name);
    }
}

bool recall_is_owed(const struct coordinator *coordinator)
{
    return !coordinator->has_planned && coordinator->round.size == 0 &&
           coordinator->setup.has_record && !coordinator->setup.leases_are_out;
}

void recall_history(struct coordinator *coordinator, struct peer *peer, millis now)
{
    struct last_generation *history = &peer->hello.last;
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
    coordinator->has_run = coordinator->has_predecessor = true;
    coordinator->earlier_timeout = clock_later(coordinator->earlier_timeout, history->node_timeout);
    round->recalled_running |= history->generation == coordinator->generation && history->running;
    if (history->restarts > coordinator->count.restarts)
        coordinator->count.restarts = history->restarts;
    if (history->etcd_failed) { /* the others need some time to see that it is back */
        coordinator->etcd_failed = true;
        coordinator->waiting_since = coordinator->born_at + coordinator->config.node_timeout;
    }
}

millis recall_due_at(const struct coordinator *coordinator)
{
    const struct job_config *terms = &coordinator->config;
    if (coordinator->stage != STAGE_GATHERING || !coordinator->round.recalled ||
        coordinator->fenced > 0)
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
    /* After an outage of etcd a node that is missing may be alive, and is simply waited for. */
    bool counts_losses = round->recalled_running && !coordinator->etcd_failed;
    for (int rank = 0; rank < round->size && counts_losses; rank++) {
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
