#include "state/holder.h"

#include "base/buffer.h"

#include <stdlib.h>
#include <string.h>

void holder_init(struct holder *holder, const struct holder_effects *effects, void *context)
{
    *holder = (struct holder){
        .effects = effects,
        .context = context,
        .slots = {.grow = effects->grow, .release = effects->release, .context = context}};
}

void holder_free(struct holder *holder)
{
    FOR_EACH_SLOT (slot, &holder->slots)
        slots_destroy(&holder->slots, slot);
    free(holder->ranks);
    arena_free(&holder->arena);
}

static struct part_id part_of(const struct holder *holder, int local_rank, enum part_kind kind)
{
    const struct holder_placement *at = &holder->placement;
    if (kind == PART_SHARED)
        return (struct part_id){.kind = kind, .index = local_rank, .count = at->ranks};
    return (struct part_id){
        .kind = kind, .index = at->first_rank + local_rank, .count = at->world_size};
}

/* -1 if it is no part of this node's ranks. */
static int local_rank_of(const struct holder *holder, struct part_id part)
{
    int local_rank = part.index - (part.kind == PART_RANK ? holder->placement.first_rank : 0);
    bool is_own = local_rank >= 0 && local_rank < holder->placement.ranks &&
                  part_equal(part, part_of(holder, local_rank, part.kind));
    return is_own ? local_rank : -1;
}

static bool is_of_this_run(const struct holder *holder, struct snapshot_id id)
{
    return holder->phase >= HOLDER_RESTORING && id.run == holder->plan.run &&
           id.nonce == holder->plan.nonce;
}

static void reply(struct holder *holder, int local_rank, struct state_message message)
{
    holder->effects->send_to_worker(holder->context, local_rank, &message, NULL, 0);
}

static void send_to_active(struct holder *holder, struct state_message message)
{
    for (int i = 0; i < holder->placement.ranks; i++)
        if (holder->ranks[i].is_active)
            reply(holder, i, message);
}

static void send_to_leader(struct holder *holder, struct state_message message)
{
    message.node = holder->placement.node;
    holder->effects->send_to_leader(holder->context, &message);
}

/* Memory */

/* Its memory is kept for the next snapshot, if that can use it. */
static void free_slot(struct holder *holder, struct slot *slot)
{
    bool is_reusable =
        holder->phase != HOLDER_OVER && (slot->is_replica ? is_of_this_run(holder, slot->id)
                                                          : local_rank_of(holder, slot->part) >= 0);
    slot->state = SLOT_FREE;
    if (!is_reusable && slot->pins == 0)
        slots_destroy(&holder->slots, slot);
}

static void advance_whole(struct holder *holder, struct snapshot_id id)
{
    if (snapshot_compare(id, holder->whole) <= 0)
        return;
    holder->whole = id;
    FOR_EACH_SLOT (slot, &holder->slots)
        if (slot->state == SLOT_SEALED && snapshot_compare(slot->id, id) < 0)
            free_slot(holder, slot);
    slots_trim(&holder->slots);
}

static bool is_of_failed_round(const struct holder *holder, const struct slot *slot)
{
    return slot->state == SLOT_SEALED && !slot->is_extra && is_of_this_run(holder, slot->id) &&
           slot->id.step <= holder->failed_step && !snapshot_equal(slot->id, holder->whole);
}

/* A part of a failed round stays until now. If that was the last step, its rank may have left
 * without the outcome, and the others' extra snapshots make it whole. */
static struct slot *acquire(struct holder *holder, struct part_id part, uint64_t bytes)
{
    FOR_EACH_SLOT (slot, &holder->slots)
        if (part_equal(slot->part, part) && is_of_failed_round(holder, slot))
            free_slot(holder, slot);
    return slots_acquire(&holder->slots, part, bytes);
}

static void abandon_writing(struct holder_rank *rank)
{
    for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
        if (rank->writing[kind])
            rank->writing[kind]->state = SLOT_FREE;
        rank->writing[kind] = NULL;
    }
}

void holder_note_saved(struct holder *holder, struct snapshot_id id)
{
    holder->saved = id;
    advance_whole(holder, id);
    slots_trim(&holder->slots);
}

void holder_drop_all(struct holder *holder)
{
    FOR_EACH_SLOT (slot, &holder->slots)
        if (slot->state != SLOT_WRITING && slot->pins == 0)
            slots_destroy(&holder->slots, slot);
}

/* Answers to the leader */

static void expect_answers(struct holder *holder, enum state_message_kind kind)
{
    holder->answer = (struct state_message){.kind = kind};
    holder->has_answered = false;
    for (int i = 0; i < holder->placement.ranks; i++)
        holder->ranks[i].has_answered = false;
}

static void answer_if_complete(struct holder *holder)
{
    bool is_running = holder->phase == HOLDER_RUNNING;
    if (holder->has_answered || (!is_running && holder->phase != HOLDER_RESTORING))
        return;
    bool is_complete = true;
    for (int i = 0; i < holder->placement.ranks; i++) {
        const struct holder_rank *rank = &holder->ranks[i];
        if (is_running && !rank->is_active && !rank->has_answered)
            offer_merge(&holder->answer.offer, (struct offer){.result = OFFER_LEFT});
        is_complete &= rank->has_answered && rank->unfinished_replicas == 0;
    }
    if (!is_complete && holder->answer.offer.result != OFFER_LEFT)
        return;
    holder->has_answered = true;
    send_to_leader(holder, holder->answer);
}

/* Restoring */

bool holder_is_rejected(const struct holder *holder, struct snapshot_id id)
{
    for (int i = 0; i < MAX_REJECTED; i++)
        if (id.run && snapshot_equal(holder->rejected[i], id))
            return true;
    return false;
}

static void leave(struct holder *holder, int local_rank)
{
    abandon_writing(&holder->ranks[local_rank]);
    holder->ranks[local_rank].is_active = false;
    answer_if_complete(holder);
}

/* The last rank to open has the latest view of the directory. */
static void on_open(struct holder *holder, int local_rank, const struct state_message *message,
                    millis now)
{
    leave(holder, local_rank);
    holder->ranks[local_rank].has_opened = true;
    for (int i = 0; i < holder->placement.ranks; i++)
        if (!holder->ranks[i].has_opened)
            return;
    for (int i = 0; i < holder->placement.ranks; i++)
        holder->ranks[i] = (struct holder_rank){.is_active = true};
    holder->phase = HOLDER_OPENING;
    holder->save_interval = message->save_interval;
    if (!holder->save_at)
        holder->save_at = now + message->save_interval;

    struct arena arena = {0};
    struct state_message open = *message;
    open.holdings = slots_list(&holder->slots, &arena, holder->placement.node);
    for (int i = 0; i < open.holdings.count; i++)
        open.holdings.items[i].is_confirmed =
            snapshot_equal(open.holdings.items[i].id, holder->whole);
    open.run = holder->last_run > open.run ? holder->last_run : open.run;
    open.save_in = clock_later(holder->save_at - now, 0);
    open.addresses = (struct strlist){0};
    strlist_add(&arena, &open.addresses, holder->placement.address);
    holder->saved = (struct snapshot_id){0};
    for (int i = message->holdings.count; i-- > 0;) {
        struct holding save = message->holdings.items[i];
        save.node = IN_DIRECTORY;
        holder->saved = save.id;
        holdings_add(&open.holdings, &arena, save);
    }
    for (int i = 0; i < MAX_REJECTED && i < holder->rejected_count; i++)
        holdings_add(&open.holdings, &arena,
                     (struct holding){.id = holder->rejected[i], .node = REJECTED});
    send_to_leader(holder, open);
    arena_free(&arena);
}

/* This node if the plan has it hold the part. Otherwise the ranks spread over those that do. */
static const struct holding *find_source(const struct holder *holder, int local_rank,
                                         struct part_id part)
{
    const struct holdings *sources = &holder->plan.holdings;
    const struct holding *found = NULL;
    for (int i = 0; i < sources->count; i++) {
        const struct holding *source =
            &sources->items[(holder->placement.first_rank + local_rank + i) % sources->count];
        bool has_it = part.count == 0 ? source->shared_parts > 0 : holding_has(source, part);
        if (has_it && (!found || source->node == holder->placement.node))
            found = source;
    }
    return found;
}

static void on_plan(struct holder *holder, const struct state_message *plan)
{
    if (plan->addresses.count != holder->placement.nodes)
        return;
    arena_free(&holder->arena);
    const char *text = state_message_format(plan, &holder->arena);
    state_message_parse(&holder->plan, &holder->arena, text, strlen(text));
    holder->phase = plan->is_fatal ? HOLDER_IDLE : HOLDER_RESTORING;
    holder->last_run = plan->run;
    holder->reads_from_peers = false;
    holder->failed_step = 0;
    expect_answers(holder, STATE_VERDICT);
    /* Nodes with other numbers of ranks have shared the replicated tensors out differently. */
    for (int i = 0; i < holder->placement.ranks; i++) {
        const struct holding *source = find_source(holder, i, (struct part_id){0});
        struct state_message own = *plan;
        own.addresses = (struct strlist){0};
        own.holdings =
            (struct holdings){.items = (struct holding *)source, .count = source != NULL};
        if (holder->ranks[i].is_active)
            reply(holder, i, own);
    }
}

static void on_locate(struct holder *holder, int local_rank, struct part_id part)
{
    const struct holding *source = find_source(holder, local_rank, part);
    struct state_message location = {.kind = STATE_LOCATION, .source = holder->placement.node};
    const struct slot *slot = NULL;
    if (source && source->node == holder->placement.node) {
        slot = slots_find(&holder->slots, holder->plan.id, part);
        location.bytes[0] = slot ? slot->bytes : 0;
    } else if (source && source->node >= 0 && source->node < holder->placement.nodes) {
        holder->reads_from_peers = true;
        location.source = source->node;
        location.text = holder->plan.addresses.items[source->node];
    }
    holder->effects->send_to_worker(holder->context, local_rank, &location, slot ? &slot->fd : NULL,
                                    slot != NULL);
}

static void on_verdict(struct holder *holder, int local_rank, const struct state_message *verdict)
{
    holder->ranks[local_rank].has_answered = true;
    if (verdict->text && !holder->answer.text) {
        holder->answer.text = arena_strdup(&holder->arena, verdict->text);
        holder->answer.source = verdict->source;
    }
    struct slot *damaged = slots_find(&holder->slots, holder->plan.id, verdict->part);
    if (verdict->text && verdict->source == holder->placement.node && damaged)
        free_slot(holder, damaged);
    answer_if_complete(holder);
}

/* All ranks have restored, so no other snapshot of an earlier run is needed. */
static void on_restored(struct holder *holder)
{
    if (!snapshot_equal(holder->restored, holder->plan.id))
        holder->failures = 0;
    holder->restored = holder->whole = holder->plan.id;
    FOR_EACH_SLOT (slot, &holder->slots) {
        bool is_needed = slot->state == SLOT_SEALED && (snapshot_equal(slot->id, holder->whole) ||
                                                        is_of_this_run(holder, slot->id));
        if (slot->state != SLOT_WRITING && !is_needed)
            free_slot(holder, slot);
    }
    slots_trim(&holder->slots);
}

/* Rounds */

static void on_acquire(struct holder *holder, int local_rank, const struct state_message *request)
{
    struct holder_rank *rank = &holder->ranks[local_rank];
    struct state_message answer = {.kind = STATE_SLOTS};
    int fds[PART_KIND_COUNT];
    abandon_writing(rank);
    for (enum part_kind kind = 0; kind < PART_KIND_COUNT; kind++) {
        struct slot *slot =
            acquire(holder, part_of(holder, local_rank, kind), request->bytes[kind]);
        if (!slot) {
            /* A save that is being written gives its memory back in time. */
            abandon_writing(rank);
            answer.offer.result =
                slots_has_pinned(&holder->slots) ? OFFER_SKIPPED : OFFER_NO_MEMORY;
            reply(holder, local_rank, answer);
            return;
        }
        rank->writing[kind] = slot;
        answer.slots[kind] = slot->number;
        fds[kind] = slot->fd;
    }
    struct buffer live = {0};
    FOR_EACH_SLOT (slot, &holder->slots)
        if (local_rank_of(holder, slot->part) == local_rank)
            buffer_printf(&live, "(%d)", slot->number);
    answer.live_slots = buffer_text(&live);
    holder->effects->send_to_worker(holder->context, local_rank, &answer, fds, PART_KIND_COUNT);
    buffer_free(&live);
}

static bool is_sealed_for(const struct slot *slot, struct part_id part)
{
    return slot->state == SLOT_SEALED && part_equal(slot->part, part);
}

/* It takes the place of an earlier try at the same step. An extra one also takes that of the
 * earlier extra ones but the last, which the other ranks may not have got past. */
static void seal(struct holder *holder, struct slot *slot)
{
    struct snapshot_id last_extra = {0};
    FOR_EACH_SLOT (other, &holder->slots)
        if (is_sealed_for(other, slot->part) && other->is_extra &&
            snapshot_compare(other->id, last_extra) > 0)
            last_extra = other->id;
    FOR_EACH_SLOT (other, &holder->slots) {
        bool is_old_extra = slot->is_extra && other->is_extra &&
                            !snapshot_equal(other->id, last_extra) &&
                            !snapshot_equal(other->id, holder->whole);
        if (is_sealed_for(other, slot->part) &&
            (is_old_extra || snapshot_compare(other->id, slot->id) == 0))
            free_slot(holder, other);
    }
    slot->state = SLOT_SEALED;
}

static void resume_if_replicated(struct holder *holder, int local_rank)
{
    struct holder_rank *rank = &holder->ranks[local_rank];
    /* A fault cancels the copies. */
    if (!rank->awaits_replicas || (rank->unfinished_replicas > 0 && !holder->has_fault))
        return;
    rank->awaits_replicas = false;
    reply(holder, local_rank, (struct state_message){.kind = STATE_RESUME, .is_extra = true});
}

/* With no shared directory each node saves alone, so each needs every part. */
static int count_replicas(const struct holder *holder, bool is_extra)
{
    if (!holder->plan.shares_directory)
        return holder->placement.nodes - 1;
    return holder->placement.nodes > 1 && !is_extra;
}

static void on_offer(struct holder *holder, int local_rank, const struct state_message *message)
{
    struct holder_rank *rank = &holder->ranks[local_rank];
    struct offer offer = message->offer;
    struct slot *own = rank->writing[PART_RANK];
    if (offer.result == OFFER_SEALED && own && is_of_this_run(holder, offer.id)) {
        for (int kind = 0; kind < PART_KIND_COUNT; kind++) {
            rank->writing[kind]->id = offer.id;
            rank->writing[kind]->is_extra = message->is_extra;
            seal(holder, rank->writing[kind]);
            rank->writing[kind] = NULL;
        }
        int replicas = count_replicas(holder, message->is_extra);
        rank->unfinished_replicas += replicas;
        for (int i = 1; i <= replicas; i++)
            holder->effects->replicate(holder->context, own,
                                       (holder->placement.node + i) % holder->placement.nodes);
    } else if (offer.result <= OFFER_SEALED) {
        offer.result = OFFER_SKIPPED;
    }
    abandon_writing(rank);
    if (message->is_extra) {
        if (offer.result == OFFER_NO_MEMORY)
            holder->staged = offer.id;
        rank->awaits_replicas = true;
        resume_if_replicated(holder, local_rank);
    } else if (holder->phase == HOLDER_RUNNING && !rank->has_answered) {
        rank->has_answered = true;
        offer_merge(&holder->answer.offer, offer);
        answer_if_complete(holder);
    }
}

void holder_replicated(struct holder *holder, struct snapshot_id id, struct part_id part)
{
    int local_rank = local_rank_of(holder, part);
    if (!holder->ranks || !is_of_this_run(holder, id) || local_rank < 0)
        return;
    holder->ranks[local_rank].unfinished_replicas--;
    resume_if_replicated(holder, local_rank);
    answer_if_complete(holder);
}

struct slot *holder_begin_replica(struct holder *holder, const struct state_message *request)
{
    struct snapshot_id id = request->id;
    /* Another node's ranks may still be finishing after this node's attempt has ended. */
    if (!id.run || id.run != holder->plan.run || id.nonce != holder->plan.nonce ||
        request->part.kind != PART_RANK || request->part.count != holder->placement.world_size)
        return NULL;
    struct slot *slot = acquire(holder, request->part, request->bytes[0]);
    if (slot) {
        slot->id = id;
        slot->is_replica = true;
        slot->is_extra = request->is_extra;
    }
    return slot;
}

void holder_end_replica(struct holder *holder, struct slot *slot, bool is_complete)
{
    if (is_complete)
        seal(holder, slot);
    else
        free_slot(holder, slot);
}

static void on_round(struct holder *holder, struct offer outcome, millis now)
{
    if (holder->phase != (outcome.result == OFFER_NONE ? HOLDER_RESTORING : HOLDER_RUNNING))
        return;
    holder->phase = outcome.result >= OFFER_NO_MEMORY ? HOLDER_OVER : HOLDER_RUNNING;
    if (outcome.result == OFFER_NONE) {
        on_restored(holder);
    } else if (outcome.result == OFFER_SEALED) {
        advance_whole(holder, outcome.id);
    } else if (outcome.result != OFFER_LEFT) {
        if (outcome.id.step > holder->failed_step)
            holder->failed_step = outcome.id.step;
        FOR_EACH_SLOT (slot, &holder->slots) {
            bool is_useless = slot->id.step < outcome.id.step || outcome.result == OFFER_NOT_FINITE;
            if ((is_useless && is_of_failed_round(holder, slot)) || slot->state == SLOT_FREE)
                free_slot(holder, slot);
        }
    }
    expect_answers(holder, STATE_OFFER);
    send_to_active(holder,
                   (struct state_message){.kind = STATE_ROUND, .offer = outcome, .sent_at = now});
    answer_if_complete(holder);
}

/* Inputs */

void holder_receive_from_worker(struct holder *holder, int local_rank,
                                const struct state_message *message, millis now)
{
    bool is_active = holder->ranks[local_rank].is_active;
    bool is_restoring = is_active && holder->phase == HOLDER_RESTORING;
    bool has_restored = is_active && holder->phase >= HOLDER_RUNNING;
    if (message->kind == STATE_OPEN)
        on_open(holder, local_rank, message, now);
    else if (message->kind == STATE_GOODBYE)
        leave(holder, local_rank);
    else if (message->kind == STATE_LOCATE && is_restoring)
        on_locate(holder, local_rank, message->part);
    else if (message->kind == STATE_VERDICT && is_restoring)
        on_verdict(holder, local_rank, message);
    else if (message->kind == STATE_ACQUIRE && has_restored)
        on_acquire(holder, local_rank, message);
    else if (message->kind == STATE_OFFER && has_restored)
        on_offer(holder, local_rank, message);
    else if (message->kind == STATE_SAVED && has_restored && is_of_this_run(holder, message->id))
        holder_note_saved(holder, message->id);
}

/* Until the stop comes, the other ranks go on waiting for a killed one. So none gets further than
 * one step past the last whole one. */
void holder_lose_worker(struct holder *holder, int local_rank)
{
    holder->ranks[local_rank].has_opened = false;
    holder->ranks[local_rank].is_lost = true;
    if (holder->is_stopping)
        leave(holder, local_rank);
}

void holder_receive_from_leader(struct holder *holder, const struct state_message *message,
                                millis now)
{
    if (message->kind == STATE_SAVE)
        holder->save_at = now + holder->save_interval;
    if (!holder->ranks)
        return;
    if (message->kind == STATE_PLAN &&
        (holder->phase == HOLDER_OPENING || holder->phase == HOLDER_RESTORING))
        on_plan(holder, message);
    else if (message->kind == STATE_ROUND)
        on_round(holder, message->offer, now);
    else if (message->kind == STATE_STOPPING && holder->phase == HOLDER_RUNNING)
        send_to_active(holder, *message);
}

void holder_begin_attempt(struct holder *holder, struct holder_placement placement)
{
    free(holder->ranks);
    holder->placement = placement;
    holder->ranks = xcalloc((size_t)placement.ranks, sizeof *holder->ranks);
    holder->phase = HOLDER_IDLE;
    holder->is_stopping = holder->has_fault = false;
}

void holder_note_stop(struct holder *holder, bool has_fault)
{
    if (!holder->ranks)
        return;
    holder->is_stopping = true;
    holder->has_fault |= has_fault;
    for (int i = 0; i < holder->placement.ranks; i++) {
        if (holder->ranks[i].is_lost)
            leave(holder, i);
        resume_if_replicated(holder, i);
    }
    if (has_fault && holder->phase == HOLDER_RUNNING)
        send_to_active(holder,
                       (struct state_message){.kind = STATE_ROUND, .offer.result = OFFER_LEFT});
}

void holder_end_attempt(struct holder *holder, bool failed_at_once)
{
    if (!holder->ranks)
        return;
    for (int i = 0; i < holder->placement.ranks; i++)
        leave(holder, i);
    if (failed_at_once && holder->phase >= HOLDER_RUNNING && holder->restored.run &&
        ++holder->failures == MAX_FAILURES_AT_ONCE)
        holder->rejected[holder->rejected_count++ % MAX_REJECTED] = holder->restored;
    free(holder->ranks);
    holder->ranks = NULL;
    holder->phase = HOLDER_IDLE;
}
