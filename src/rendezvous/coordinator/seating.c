/* Choosing the nodes of a generation, and telling each its place. */
#include "rendezvous/coordinator/state.h"

#include "base/net/ip.h"

#include <stdlib.h>

void round_reset(struct coordinator *coordinator, int size)
{
    struct round *round = &coordinator->round;
    arena_free(&round->arena);
    *round = (struct round){.size = size, .host_rank = -1};
    round->seats = arena_alloc(&round->arena, (size_t)size, sizeof *round->seats);
    round->testimonies = arena_alloc(&round->arena, (size_t)size, sizeof *round->testimonies);
    round->failures = arena_alloc(&round->arena, (size_t)size, sizeof *round->failures);
}

void seats_await(struct coordinator *coordinator, enum stage stage)
{
    coordinator->stage = stage;
    coordinator->round.awaited = coordinator->round.size;
    for (int rank = 0; rank < coordinator->round.size; rank++)
        coordinator->round.seats[rank].awaited = true;
}

bool seat_answer(struct coordinator *coordinator, struct seat *seat)
{
    bool news = seat->awaited;
    coordinator->round.awaited -= news;
    seat->awaited = false;
    return news;
}

static millis last_call_ends(const struct coordinator *coordinator, int nodes)
{
    return nodes >= coordinator->config.max_nodes
               ? 0
               : coordinator->last_arrival_at + coordinator->config.last_call;
}

static millis growth_due_at(const struct coordinator *coordinator)
{
    const struct round *round = &coordinator->round;
    bool undisturbed = !round->stop_signal && !round->trouble && !round->finishing;
    if (!undisturbed || coordinator->ready == 0 || round->size >= coordinator->config.max_nodes ||
        round->awaited < round->size)
        return NEVER;
    return last_call_ends(coordinator, round->size + coordinator->ready);
}

millis seating_due_at(const struct coordinator *coordinator)
{
    if (coordinator->closing || coordinator->admitted == 0)
        return NEVER;
    if (coordinator->stage == STAGE_RUNNING)
        return growth_due_at(coordinator);
    /* All must be ready, or a spare could take the place of a node that is a moment behind. */
    if (coordinator->stage != STAGE_GATHERING || coordinator->fenced > 0 ||
        coordinator->round.recalled || missing_role(coordinator) != ROLE_COUNT ||
        coordinator->ready < coordinator->config.min_nodes ||
        coordinator->ready < coordinator->admitted)
        return NEVER;
    return clock_later(
        clock_later(coordinator->not_before, recall_uncertain_until(coordinator)),
        coordinator->has_run
            ? 0
            : last_call_ends(coordinator, coordinator->ready + coordinator->set_aside));
}

bool seating_has_enough(const struct coordinator *coordinator)
{
    return coordinator->admitted > 0 && coordinator->admitted >= coordinator->config.min_nodes &&
           missing_role(coordinator) == ROLE_COUNT;
}

millis seating_gives_up_at(const struct coordinator *coordinator)
{
    /* With enough nodes, what is left to wait for has an end of its own, or is etcd. */
    if (coordinator->stage >= STAGE_RUNNING || coordinator->stage == STAGE_RECORDING ||
        (coordinator->stage == STAGE_GATHERING && seating_has_enough(coordinator) &&
         !coordinator->was_blocked))
        return NEVER;
    millis since = coordinator->waiting_since;
    millis at = coordinator->setup.join_timeout ? since + coordinator->setup.join_timeout : NEVER;
    at = clock_earlier(at, fitness_gives_up_at(coordinator));
    for (int i = 0; i < coordinator->peer_count; i++) {
        const struct peer *peer = coordinator->peers[i];
        if (is_node(peer) && peer->hello.join_timeout)
            at = clock_earlier(at, clock_later(since, peer->joined_at) + peer->hello.join_timeout);
    }
    return at;
}

struct candidate {
    struct peer *peer;
    const char *address;
    int seniority; /* the lower, the earlier */
};

/* Nodes of the latest generation keep their order. Then come those that asked for a rank. */
static int seniority_of(const struct coordinator *coordinator, const struct peer *peer)
{
    const struct last_generation *history = &peer->hello.last;
    if (history->generation == coordinator->generation && history->node_rank >= 0)
        return history->node_rank;
    return MAX_NODES + (peer->hello.rank >= 0 ? peer->hello.rank : MAX_NODES);
}

static int by_seniority(const void *left, const void *right)
{
    const struct candidate *a = left;
    const struct candidate *b = right;
    return a->seniority != b->seniority ? a->seniority - b->seniority
                                        : a->peer->arrival - b->peer->arrival;
}

static int by_address(const void *left, const void *right)
{
    int order = ip_compare(((const struct candidate *)left)->address,
                           ((const struct candidate *)right)->address);
    return order ? order : by_seniority(left, right);
}

/* A node on this machine may know itself only as loopback. Nodes elsewhere have found out better.
 */
static const char *address_of_this_machine(const struct coordinator *coordinator)
{
    for (int i = 0; i < coordinator->peer_count; i++) {
        const struct peer *peer = coordinator->peers[i];
        if (peer->standing == PEER_ADMITTED && *peer->reached_at &&
            !ip_is_loopback(peer->reached_at))
            return peer->reached_at;
    }
    return NULL;
}

static struct candidate *list_candidates(struct coordinator *coordinator)
{
    struct candidate *candidates =
        arena_alloc(&coordinator->scratch, (size_t)coordinator->admitted, sizeof *candidates);
    const char *this_machine = address_of_this_machine(coordinator);
    for (int i = 0, count = 0; i < coordinator->peer_count; i++) {
        struct peer *peer = coordinator->peers[i];
        if (peer->standing != PEER_ADMITTED)
            continue;
        bool here =
            this_machine && !peer->hello.address_is_given && ip_is_loopback(peer->hello.address);
        candidates[count++] = (struct candidate){peer, here ? this_machine : peer->hello.address,
                                                 seniority_of(coordinator, peer)};
    }
    qsort(candidates, (size_t)coordinator->admitted, sizeof *candidates, by_seniority);
    return candidates;
}

/* A spare that has a missing role goes ahead of the last newcomer. */
static void make_up_for_roles(const struct coordinator *coordinator, struct candidate *candidates,
                              int size)
{
    int last = size - 1;
    for (int role = 0; role < ROLE_COUNT; role++) {
        int first = 0;
        while (first < coordinator->admitted && candidates[first].peer->hello.counts.of[role] == 0)
            first++;
        if (!coordinator->needed.of[role] || first < size || first == coordinator->admitted ||
            last < 0 || candidates[last].peer->is_veteran)
            continue;
        struct candidate displaced = candidates[last];
        candidates[last--] = candidates[first];
        candidates[first] = displaced;
    }
}

static void take_seat(struct coordinator *coordinator, int rank, const struct candidate *candidate)
{
    struct round *round = &coordinator->round;
    struct peer *peer = candidate->peer;
    const struct role_counts *counts = &peer->hello.counts;
    round->seats[rank] = (struct seat){
        .peer = peer,
        .identity = peer->hello.identity,
        .name = arena_printf(&round->arena, "node %d (%s, %s)", rank, peer->hello.host,
                             candidate->address),
        .address = arena_strdup(&round->arena, candidate->address),
        .trainers = counts->of[ROLE_TRAINER],
    };
    peer->seat = &round->seats[rank];
    peer->hello.last.generation = coordinator->generation;
    peer->hello.last.node_rank = rank;
    round->host_rank = peer->hosts ? rank : round->host_rank;
    round->untrained += counts->of[ROLE_TRAINER] > 0;
    round->has_trainers |= counts->of[ROLE_TRAINER] > 0;
}

/* In a job of a fixed size, a node gets the very rank that it asked for. */
static void deal_seats(struct coordinator *coordinator, const struct candidate *candidates)
{
    const struct round *round = &coordinator->round;
    bool exact = !is_elastic(coordinator) && !coordinator->config.sort_by_address;
    for (int i = 0; exact && i < round->size; i++)
        if (candidates[i].peer->hello.rank >= 0)
            take_seat(coordinator, candidates[i].peer->hello.rank, &candidates[i]);
    for (int i = 0, rank = 0; i < round->size; i++) {
        if (candidates[i].peer->seat)
            continue;
        while (round->seats[rank].peer)
            rank++;
        take_seat(coordinator, rank, &candidates[i]);
    }
}

struct last_generation seating_history(const struct coordinator *coordinator)
{
    return (struct last_generation){.generation = coordinator->generation,
                                    .restarts = coordinator->count.restarts,
                                    .nodes = coordinator->round.size,
                                    .node_rank = -1,
                                    .host_rank = coordinator->round.host_rank,
                                    .node_timeout = coordinator->config.node_timeout};
}

static void record_generation(struct coordinator *coordinator)
{
    const struct round *round = &coordinator->round;
    struct last_generation history = seating_history(coordinator);
    struct lease_holders holders = {
        .beacons = arena_alloc(&coordinator->scratch, (size_t)round->size, sizeof(struct beacon)),
        .node_timeout = history.node_timeout};
    for (int rank = 0; rank < round->size; rank++) {
        const struct hello *hello = &round->seats[rank].peer->hello;
        if (rank != round->host_rank)
            holders.beacons[holders.count++] =
                (struct beacon){hello->identity, hello->address, hello->liveness_port};
    }
    coordinator->setup.effects->record(coordinator->setup.context, &history, &holders);
}

void seating_choose(struct coordinator *coordinator, millis now)
{
    int size = coordinator->admitted < coordinator->config.max_nodes
                   ? coordinator->admitted
                   : coordinator->config.max_nodes;
    struct candidate *candidates = list_candidates(coordinator);
    make_up_for_roles(coordinator, candidates, size);
    if (coordinator->config.sort_by_address)
        qsort(candidates, (size_t)size, sizeof *candidates, by_address);
    for (int i = 0; i < coordinator->admitted; i++) /* a latecomer's may be the highest */
        if (candidates[i].peer->hello.last.generation > coordinator->generation)
            coordinator->generation = candidates[i].peer->hello.last.generation;
    coordinator->generation++;
    coordinator->has_planned = true;
    round_reset(coordinator, size);
    deal_seats(coordinator, candidates);
    coordinator->stage = STAGE_RECORDING;
    if (coordinator->setup.effects->record)
        record_generation(coordinator);
    else
        seating_announce(coordinator, now);
}

/* The first node that has such workers, or else the first of all. */
static const struct seat *first_with(const struct round *round, enum role role)
{
    for (int rank = 0; rank < round->size; rank++)
        if (round->seats[rank].peer->hello.counts.of[role] > 0)
            return &round->seats[rank];
    return round->seats;
}

static const char *store_on(struct arena *arena, const struct seat *seat)
{
    return endpoint_format(arena, seat->address, seat->peer->ports.store_port);
}

static void add_counts(struct role_counts *sum, const struct role_counts *counts)
{
    for (int role = 0; role < ROLE_COUNT; role++)
        sum->of[role] += counts->of[role];
}

static struct placement describe_job(struct coordinator *coordinator)
{
    const struct round *round = &coordinator->round;
    struct arena *arena = &coordinator->scratch;
    const struct seat *server = first_with(round, ROLE_SERVER);
    struct placement job = {
        .generation = coordinator->generation,
        .restarts = coordinator->count.restarts,
        .max_restarts = coordinator->config.restarts.max_restarts,
        .nodes = round->size,
        .trainer_nodes = round->untrained,
        .store = store_on(arena, first_with(round, ROLE_TRAINER)),
        .barrier = endpoint_format(arena, server->address, server->peer->ports.barrier_port),
    };
    struct buffer node_list = {0};
    for (int rank = 0; rank < round->size; rank++) {
        const struct seat *seat = &round->seats[rank];
        add_counts(&job.totals, &seat->peer->hello.counts);
        node_list_add(&node_list, seat->address, &seat->peer->hello.counts,
                      seat->peer->ports.worker_ports);
    }
    job.node_list = buffer_finish(&node_list, arena);
    return job;
}

void seating_announce(struct coordinator *coordinator, millis now)
{
    const struct round *round = &coordinator->round;
    struct message plan = {.kind = MESSAGE_PLAN, .placement = describe_job(coordinator)};
    struct placement *placement = &plan.placement;
    const char *node_list = placement->node_list;
    plan.host_rank = round->host_rank;
    plan.resume = tables_settle_note(coordinator);
    coordinator->round.totals = placement->totals;
    coordinator->waiting_since = coordinator->was_blocked ? coordinator->waiting_since : now;
    sweep_by(coordinator, now);
    seats_await(coordinator, STAGE_CHECKING);
    for (int rank = 0; rank < round->size; rank++) {
        const struct seat *seat = &round->seats[rank];
        placement->node_rank = rank;
        placement->address = seat->address;
        placement->node_list = seat->peer->hello.needs_node_list ? node_list : NULL;
        plan.next_node = store_on(&coordinator->scratch, &round->seats[(rank + 1) % round->size]);
        peer_set_ready(coordinator, seat->peer, false);
        peer_send(coordinator, seat->peer, &plan);
        add_counts(&placement->before, &seat->peer->hello.counts);
        placement->trainer_node_rank += seat->trainers > 0;
    }
    for (int i = 0; i < coordinator->peer_count; i++)
        if (coordinator->peers[i]->standing == PEER_ADMITTED && !coordinator->peers[i]->seat)
            notices_tell_spare(coordinator, coordinator->peers[i], !coordinator->has_run);
}
