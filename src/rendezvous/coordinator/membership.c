#include "rendezvous/coordinator/membership.h"

#include "base/text.h"
#include "job/root_cause.h"

void membership_reset(struct membership *membership, int generation, int size)
{
    struct arena *arena = &membership->arena;
    arena_free(arena);
    *membership = (struct membership){.generation = generation, .size = size, .host_rank = -1};
    membership->slots = arena_alloc(arena, (size_t)size, sizeof *membership->slots);
    membership->failures = arena_alloc(arena, (size_t)size, sizeof *membership->failures);
}

void membership_await_all(struct membership *membership)
{
    membership->awaited = membership->size;
    for (int rank = 0; rank < membership->size; rank++)
        membership->slots[rank].is_awaited = true;
}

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
        if (!report->servers_lived)
            return NULL;
        if (report->needs_lost_save)
            text = report->lost_save;
    }
    return text;
}
