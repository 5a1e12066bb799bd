#include "rendezvous/coordinator/assign.h"

#include "base/net/ip.h"

#include <stdlib.h>

struct rank_candidate {
    struct peer *peer;
    const char *address;
    int precedence; /* the lower, the earlier */
};

/* Nodes of the latest generation keep their order. Then come those that asked for a rank. */
static int precedence_of(const struct hello *hello, int generation)
{
    if (hello->last.generation == generation && hello->last.node_rank >= 0)
        return hello->last.node_rank;
    return MAX_NODES + (hello->rank >= 0 ? hello->rank : MAX_NODES);
}

static int by_precedence(const void *left, const void *right)
{
    const struct rank_candidate *a = left;
    const struct rank_candidate *b = right;
    return a->precedence != b->precedence ? a->precedence - b->precedence
                                          : a->peer->arrival - b->peer->arrival;
}

static int by_address(const void *left, const void *right)
{
    const struct rank_candidate *a = left;
    const struct rank_candidate *b = right;
    int order = ip_compare(a->address, b->address);
    return order ? order : by_precedence(left, right);
}

/* The address at which nodes on other machines have reached this one, or NULL. */
static const char *external_address(const struct peer_table *peers)
{
    for (int i = 0; i < peers->count; i++) {
        const struct peer *peer = peers->items[i];
        if (peer->state == PEER_ADMITTED && *peer->local_address &&
            !ip_is_loopback(peer->local_address))
            return peer->local_address;
    }
    return NULL;
}

static struct rank_candidate *list_candidates(const struct peer_table *peers, int generation)
{
    struct rank_candidate *candidates = xcalloc((size_t)peers->admitted, sizeof *candidates);
    const char *external = external_address(peers);
    for (int i = 0, count = 0; i < peers->count; i++) {
        struct peer *peer = peers->items[i];
        if (peer->state != PEER_ADMITTED)
            continue;
        /* A node on this machine may know itself only as loopback. */
        bool is_local = !peer->hello.address_is_given && ip_is_loopback(peer->hello.address);
        candidates[count++] = (struct rank_candidate){
            .peer = peer,
            .address = is_local && external ? external : peer->hello.address,
            .precedence = precedence_of(&peer->hello, generation),
        };
    }
    qsort(candidates, (size_t)peers->admitted, sizeof *candidates, by_precedence);
    return candidates;
}

/* The first `size` are chosen. A spare with a role that they lack replaces the last newcomer. */
static void cover_roles(struct rank_candidate *candidates, int count, int size,
                        const struct role_counts *needed)
{
    int last = size - 1;
    for (int role = 0; role < ROLE_COUNT; role++) {
        int first = 0;
        while (first < count && candidates[first].peer->hello.counts.of[role] == 0)
            first++;
        if (!needed->of[role] || first < size || first == count || last < 0 ||
            candidates[last].peer->is_previous_member)
            continue;
        struct rank_candidate displaced = candidates[last];
        candidates[last--] = candidates[first];
        candidates[first] = displaced;
    }
}

static void add_counts(struct role_counts *sum, const struct role_counts *counts)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        sum->of[role] += counts->of[role];
}

static void fill_slot(struct membership *membership, int rank,
                      const struct rank_candidate *candidate)
{
    struct peer *peer = candidate->peer;
    struct hello *hello = &peer->hello;
    peer->slot = &membership->slots[rank];
    *peer->slot = (struct node_slot){
        .peer = peer,
        .identity = hello->identity,
        .name = arena_printf(&membership->arena, "node %d (%s, %s)", rank, hello->host,
                             candidate->address),
        .address = arena_strdup(&membership->arena, candidate->address),
        .trainers = hello->counts.of[ROLE_TRAINER],
    };
    hello->last.generation = membership->generation;
    hello->last.node_rank = rank;
    if (peer->is_host)
        membership->host_rank = rank;
    membership->untrained += hello->counts.of[ROLE_TRAINER] > 0;
    add_counts(&membership->totals, &hello->counts);
}

void assign_ranks(struct membership *membership, const struct peer_table *peers,
                  const struct job_config *config, const struct role_counts *needed)
{
    int size = peers->admitted < config->max_nodes ? peers->admitted : config->max_nodes;
    struct rank_candidate *candidates = list_candidates(peers, membership->generation);
    cover_roles(candidates, peers->admitted, size, needed);
    if (config->sort_by_address)
        qsort(candidates, (size_t)size, sizeof *candidates, by_address);

    int highest = membership->generation;
    for (int i = 0; i < peers->admitted; i++) /* a node that came late may know of a higher one */
        if (candidates[i].peer->hello.last.generation > highest)
            highest = candidates[i].peer->hello.last.generation;
    membership_reset(membership, highest + 1, size);

    /* In a job of a fixed size, a node gets the very rank that it asked for. */
    bool honours_ranks = config->min_nodes == config->max_nodes && !config->sort_by_address;
    for (int i = 0; honours_ranks && i < size; i++)
        if (candidates[i].peer->hello.rank >= 0)
            fill_slot(membership, candidates[i].peer->hello.rank, &candidates[i]);
    for (int i = 0, rank = 0; i < size; i++) {
        if (candidates[i].peer->slot)
            continue;
        while (membership->slots[rank].peer)
            rank++;
        fill_slot(membership, rank, &candidates[i]);
    }
    free(candidates);
}

/* The first node that has such workers, or else the first of all. */
static const struct node_slot *first_with(const struct membership *membership, enum role role)
{
    for (int rank = 0; rank < membership->size; rank++)
        if (membership->slots[rank].peer->hello.counts.of[role] > 0)
            return &membership->slots[rank];
    return membership->slots;
}

static const char *store_endpoint(struct arena *arena, const struct node_slot *slot)
{
    return endpoint_format(arena, slot->address, slot->peer->ports.store_port);
}

void assign_send_plans(const struct membership *membership, struct message plan)
{
    struct arena arena = {0};
    struct buffer node_list = {0};
    for (int rank = 0; rank < membership->size; rank++) {
        const struct node_slot *slot = &membership->slots[rank];
        node_list_add(&node_list, slot->address, &slot->peer->hello.counts,
                      slot->peer->ports.worker_ports);
    }
    const struct node_slot *server = first_with(membership, ROLE_SERVER);
    struct placement *placement = &plan.placement;
    placement->generation = membership->generation;
    placement->nodes = membership->size;
    placement->trainer_nodes = membership->untrained;
    placement->totals = membership->totals;
    placement->store = store_endpoint(&arena, first_with(membership, ROLE_TRAINER));
    placement->barrier = endpoint_format(&arena, server->address, server->peer->ports.barrier_port);
    plan.host_rank = membership->host_rank;

    for (int rank = 0; rank < membership->size; rank++) {
        const struct node_slot *slot = &membership->slots[rank];
        placement->node_rank = rank;
        placement->address = slot->address;
        placement->node_list = slot->peer->hello.needs_node_list ? buffer_text(&node_list) : NULL;
        plan.next_node = store_endpoint(&arena, &membership->slots[(rank + 1) % membership->size]);
        peer_send(slot->peer, &plan);
        add_counts(&placement->before, &slot->peer->hello.counts);
        placement->trainer_node_rank += slot->trainers > 0;
    }
    buffer_free(&node_list);
    arena_free(&arena);
}
