#include "state/slots.h"

#include <stdlib.h>

enum {
    SLOTS_PER_PART = 2
};

static bool is_available(const struct slot *slot)
{
    return slot->state == SLOT_FREE && slot->pins == 0;
}

void slots_destroy(struct slots *slots, struct slot *slot)
{
    LIST_REMOVE(slot, link);
    slots->release(slots->context, slot);
    free(slot);
}

struct slot *slots_acquire(struct slots *slots, struct part_id part, uint64_t bytes)
{
    struct slot *chosen = NULL;
    FOR_EACH_SLOT (slot, slots)
        if (is_available(slot) && part_equal(slot->part, part))
            chosen = slot;
    if (!chosen) {
        chosen = xcalloc(1, sizeof *chosen);
        *chosen = (struct slot){.number = ++slots->last_number, .fd = -1, .part = part};
        LIST_INSERT_HEAD(&slots->list, chosen, link);
    }
    if (chosen->capacity < bytes && !slots->grow(slots->context, chosen, bytes)) {
        slots_destroy(slots, chosen);
        return NULL;
    }
    chosen->capacity = chosen->capacity > bytes ? chosen->capacity : bytes;
    chosen->bytes = bytes;
    chosen->state = SLOT_WRITING;
    chosen->id = (struct snapshot_id){0};
    chosen->is_replica = chosen->is_extra = false;
    return chosen;
}

void slots_trim(struct slots *slots)
{
    FOR_EACH_SLOT (slot, slots) {
        int count = 0;
        const struct slot *other;
        LIST_FOREACH(other, &slots->list, link)
        count += other->pins == 0 && part_equal(other->part, slot->part);
        if (is_available(slot) && count > SLOTS_PER_PART)
            slots_destroy(slots, slot);
    }
}

struct slot *slots_find(const struct slots *slots, struct snapshot_id id, struct part_id part)
{
    FOR_EACH_SLOT (slot, slots)
        if (slot->state == SLOT_SEALED && snapshot_equal(slot->id, id) &&
            part_equal(slot->part, part))
            return slot;
    return NULL;
}

bool slots_has_pinned(const struct slots *slots)
{
    FOR_EACH_SLOT (slot, slots)
        if (slot->pins > 0)
            return true;
    return false;
}

/* How many parts in a row are held, from this slot's on. */
static int run_length(const struct slots *slots, const struct slot *first)
{
    struct part_id part = first->part;
    while (slots_find(slots, first->id, part))
        part.index++;
    return part.index - first->part.index;
}

static int count_shared(const struct slots *slots, struct snapshot_id id)
{
    FOR_EACH_SLOT (slot, slots)
        if (slot->state == SLOT_SEALED && slot->part.kind == PART_SHARED && slot->part.index == 0 &&
            snapshot_equal(slot->id, id) && run_length(slots, slot) == slot->part.count)
            return slot->part.count;
    return 0;
}

struct holdings slots_list(const struct slots *slots, struct arena *arena, int node)
{
    struct holdings list = {0};
    FOR_EACH_SLOT (slot, slots) {
        struct part_id before = slot->part;
        before.index--;
        if (slot->state == SLOT_SEALED && slot->part.kind == PART_RANK &&
            !slots_find(slots, slot->id, before))
            holdings_add(&list, arena,
                         (struct holding){.id = slot->id,
                                          .node = node,
                                          .world_size = slot->part.count,
                                          .shared_parts = count_shared(slots, slot->id),
                                          .first_rank = slot->part.index,
                                          .ranks = run_length(slots, slot)});
    }
    return list;
}

uint64_t slots_bytes(const struct slots *slots)
{
    uint64_t bytes = 0;
    FOR_EACH_SLOT (slot, slots)
        bytes += slot->capacity;
    return bytes;
}
