#include "rendezvous/coordinator/membership.h"

#include "base/net/ip.h"
#include "base/text.h"
#include "job/root_cause.h"

#include <stdlib.h>
#include <string.h>

void membership_reset(struct membership *membership, int generation, int size)
{
    struct arena *arena = &membership->arena;
    arena_free(arena);
    *membership = (struct membership){.generation = generation, .size = size, .host_rank = -1};
    membership->slots = arena_alloc(arena, (size_t)size, sizeof *membership->slots);
    membership->failures = arena_alloc(arena, (size_t)size, sizeof *membership->failures);
}

/* Assigning ranks */

struct rank_candidate {
    struct peer *peer;
    const char *address;
    int precedence;   /* the lower, the earlier */
    const char *name; /* to sort by, or NULL */
};

/* Nodes of the latest generation keep their order. Then come those that asked for a rank. */
static int precedence_of(const struct hello *hello, int generation)
{
    if (hello->last.generation == generation && hello->last.node_rank >= 0)
        return hello->last.node_rank;
    return MAX_NODES + (hello->rank >= 0 ? hello->rank : MAX_NODES);
}

/* torchrun sorts by the name too, as a text. It orders launchers that share one by their pids,
 * which differ from run to run. */
static int compare_names(const struct rank_candidate *a, const struct rank_candidate *b)
{
    int order = strcmp(a->name, b->name);
    order = order ? order : ip_compare(a->address, b->address);
    return order ? order : strverscmp(a->peer->hello.devices, b->peer->hello.devices);
}

static int by_precedence(const void *left, const void *right)
{
    const struct rank_candidate *a = left;
    const struct rank_candidate *b = right;
    int order = a->precedence - b->precedence;
    if (order == 0 && a->name)
        order = compare_names(a, b);
    return order ? order : a->peer->arrival - b->peer->arrival;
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

static struct rank_candidate *list_candidates(const struct peer_table *peers, int generation,
                                              bool sorts_by_name)
{
    struct rank_candidate *candidates = xcalloc((size_t)peers->admitted, sizeof *candidates);
    const char *external = external_address(peers);
    for (int i = 0, count = 0; i < peers->count; i++) {
        struct peer *peer = peers->items[i];
        if (peer->state != PEER_ADMITTED)
            continue;
        /* A node on this machine may know itself only as loopback. */
        bool is_local = !peer->hello.address_is_given && ip_is_loopback(peer->hello.address);
        const char *name = peer->hello.address_is_given ? peer->hello.address : peer->hello.host;
        candidates[count++] = (struct rank_candidate){
            .peer = peer,
            .address = is_local && external ? external : peer->hello.address,
            .precedence = precedence_of(&peer->hello, generation),
            .name = sorts_by_name ? name : NULL,
        };
    }
    qsort(candidates, (size_t)peers->admitted, sizeof *candidates, by_precedence);
    return candidates;
}

/* Marks the fewest nodes of the last generation that hold all of its training state, and returns
 * their number, or 0 if some is lost. Each holds its own parts and those of the node before it. */
static int mark_holders(const bool *is_back, bool *is_needed, int nodes)
{
    int lost = 0;
    while (lost < nodes - 1 && is_back[lost])
        lost++;
    int count = 0;
    for (int i = lost; i < lost + nodes; i++) {
        int owner = i % nodes;
        int holder = is_back[(i + 1) % nodes] ? (i + 1) % nodes : owner;
        if (is_needed[owner] || is_needed[holder])
            continue;
        if (!is_back[holder])
            return 0;
        is_needed[holder] = true;
        count++;
    }
    return count;
}

/* When more nodes of the last generation are left than the next can have, moves those first whose
 * memory it needs. Returns false if they are too many. */
static bool keep_state(struct rank_candidate *candidates, int count, int size, int last_size)
{
    bool *is_back = xcalloc(2 * (size_t)last_size, sizeof *is_back);
    bool *is_needed = is_back + last_size;
    bool has_state = false;
    int back = 0;
    for (; back < count && candidates[back].precedence < last_size; back++) {
        is_back[candidates[back].precedence] = true;
        has_state |= candidates[back].peer->holds_state;
    }
    int needed = has_state ? mark_holders(is_back, is_needed, last_size) : 0;
    for (int i = 0, kept = 0; needed > 0 && needed <= size && i < back; i++) {
        struct rank_candidate candidate = candidates[i];
        if (!is_needed[candidate.precedence])
            continue;
        memmove(&candidates[kept + 1], &candidates[kept], (size_t)(i - kept) * sizeof candidate);
        candidates[kept++] = candidate;
    }
    free(is_back);
    return needed <= size;
}

/* The first `size` are chosen. A spare with a role that they lack replaces the last newcomer, or
 * the last of all in a job that `shrinks`. Returns whether any did. */
static bool cover_roles(struct rank_candidate *candidates, int count, int size,
                        const struct role_counts *needed, bool shrinks)
{
    int last = size - 1;
    for (int role = 0; role < ROLE_COUNT; role++) {
        int first = 0;
        while (first < count && candidates[first].peer->hello.counts.of[role] == 0)
            first++;
        if (!needed->of[role] || first < size || first == count || last < 0 ||
            (candidates[last].peer->is_previous_member && !shrinks))
            continue;
        struct rank_candidate displaced = candidates[last];
        candidates[last--] = candidates[first];
        candidates[first] = displaced;
    }
    return last < size - 1;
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

void membership_assign(struct membership *membership, const struct peer_table *peers,
                       const struct job_config *config, const struct role_counts *needed)
{
    int size = node_count_fit(NODE_COUNT_OF(config), peers->admitted);
    struct rank_candidate *candidates =
        list_candidates(peers, membership->generation, config->sort_by_name);
    bool shrinks = size < peers->admitted && candidates[size].precedence < membership->size;
    bool has_state = !shrinks || keep_state(candidates, peers->admitted, size, membership->size);
    if (cover_roles(candidates, peers->admitted, size, needed, shrinks))
        has_state = !shrinks;
    if (shrinks)
        qsort(candidates, (size_t)size, sizeof *candidates, by_precedence);
    if (config->sort_by_address)
        qsort(candidates, (size_t)size, sizeof *candidates, by_address);

    int highest = membership->generation;
    for (int i = 0; i < peers->admitted; i++) /* a node that came late may know of a higher one */
        if (candidates[i].peer->hello.last.generation > highest)
            highest = candidates[i].peer->hello.last.generation;
    membership_reset(membership, highest + 1, size);
    membership->saves_first = !has_state;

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

void membership_send_plans(const struct membership *membership, struct message plan)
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
    plan.value = membership->saves_first;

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

/* What the nodes report */

bool membership_acknowledge(struct membership *membership, struct node_slot *slot)
{
    bool was_awaited = slot->is_awaited;
    membership->awaited -= was_awaited;
    slot->is_awaited = false;
    return was_awaited;
}

void membership_send(const struct membership *membership, const struct node_slot *except,
                     const struct message *message)
{
    for (int rank = 0; rank < membership->size; rank++) {
        const struct node_slot *slot = &membership->slots[rank];
        if (slot != except && slot->peer)
            peer_send(slot->peer, message);
    }
}

void membership_add_port_check(struct membership *membership, struct node_slot *slot,
                               const struct message *checked)
{
    struct endpoint target;
    if (membership->blocked || !*checked->blocked ||
        !endpoint_parse(&membership->arena, checked->blocked, &target))
        return;
    struct node_slot *owner = NULL;
    for (int rank = 0; !owner && rank < membership->size; rank++)
        if (text_equal(membership->slots[rank].address, target.host))
            owner = &membership->slots[rank];
    membership->blocked_ends[0] = slot;
    membership->blocked_ends[1] = owner;
    membership->blocked = arena_printf(
        &membership->arena,
        "%s cannot reach port %d on %s: %s; check that address and the firewalls between them, "
        "or choose open ports with --port-range",
        slot->name, target.port, owner ? owner->name : target.host, checked->text);
}

bool membership_add_failure(struct membership *membership, struct node_slot *slot,
                            enum failure_kind kind, millis now)
{
    if (kind <= slot->failure)
        return false;
    slot->failure = kind;
    slot->failure_order = ++membership->failure_count;
    membership->failed_before_stop |= !membership->stop_signal;
    if (kind <= membership->failure)
        return false;
    membership->failure = kind;
    membership->failure_at = now;
    return true;
}

void membership_add_report(struct membership *membership, struct node_slot *slot,
                           const struct node_report *report, millis now)
{
    slot->report = *report;
    slot->report.failure = NULL;
    slot->report.lost_save = text_is_blank(report->lost_save)
                                 ? NULL
                                 : arena_strdup(&membership->arena, report->lost_save);
    if (!report->failure)
        return;
    struct node_failure *failure = &membership->failures[slot - membership->slots];
    *failure = node_failure_copy(&membership->arena, report->failure);
    failure->evidence.began_after += now;
    failure->evidence.began_by += now;
    failure->evidence.order = slot->failure_order ? slot->failure_order : INT_MAX;
}

bool membership_add_change(struct membership *membership, struct membership_change change)
{
    if (membership->change.kind) {
        change.at = clock_earlier(change.at, membership->change.at);
        membership->change.at = change.at;
    }
    if (change.kind <= membership->change.kind)
        return false;
    membership->change = change;
    membership->change.text = arena_strdup(&membership->arena, change.text);
    return true;
}

bool membership_trainers_finished(const struct membership *membership)
{
    return membership->totals.of[ROLE_TRAINER] > 0 && membership->untrained == 0;
}

bool membership_is_complete(const struct membership *membership)
{
    return membership_trainers_finished(membership) && !membership->lost_servers;
}

int membership_failed_node(const struct membership *membership)
{
    return root_cause_choose_node(membership->failures, membership->size);
}

bool membership_ended_for_change(const struct membership *membership)
{
    if (!membership->change.kind || membership_is_complete(membership) || membership->hang)
        return false;
    bool worker_failed_first = membership->failure == FAILURE_OWN &&
                               membership->failure_at + CLEARLY_EARLIER <= membership->change.at;
    return !worker_failed_first || membership_failed_node(membership) < 0;
}

/* With a server dead there can be no last save, and the job goes back to the one before. With all
 * alive, to go on without it would drop updates for no reason that the user has accepted. */
const char *membership_failed_save(const struct membership *membership)
{
    const char *text = NULL;
    for (int rank = 0; rank < membership->size; rank++) {
        const struct node_report *report = &membership->slots[rank].report;
        if (!report->last_saves_begun)
            return NULL;
        if (report->needs_lost_save)
            text = report->lost_save;
    }
    return text;
}
