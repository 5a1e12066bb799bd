/* The memory in which a launcher holds snapshots. Each slot has the image of one part. Two slots a
 * part are enough: one for the newest whole step, and one for the step that is being written. */
#pragma once

#include "state/holding.h"

#include <sys/queue.h>

struct slot {
    LIST_ENTRY(slot) link;
    int number; /* never used twice */
    int fd;     /* its owner's */
    uint64_t capacity, bytes;
    enum {
        SLOT_FREE,
        SLOT_WRITING,
        SLOT_SEALED,
    } state;
    struct snapshot_id id;
    struct part_id part;
    bool is_replica; /* of another node's */
    bool is_extra;   /* it was written outside any round */
    int pins;        /* of threads that use it; until they are done, it is not given out again */
};

struct slots {
    LIST_HEAD(, slot) list;
    int last_number;
    /* False if there is not that much memory. A new slot has a `capacity` of 0. */
    bool (*grow)(void *context, struct slot *slot, uint64_t bytes);
    void (*release)(void *context, struct slot *slot);
    void *context;
};

/* The loop's body may destroy that slot. */
#define FOR_EACH_SLOT(each, slots)                                      \
    for (struct slot * (each) = LIST_FIRST(&(slots)->list), *following; \
         (each) && (following = LIST_NEXT(each, link), true); (each) = following)

/* Returns a slot to write, or NULL if there is no memory for it. */
struct slot *slots_acquire(struct slots *slots, struct part_id part, uint64_t bytes);
void slots_destroy(struct slots *slots, struct slot *slot);
/* Gives back the free slots that a part has beyond its two. */
void slots_trim(struct slots *slots);

/* A sealed one, or NULL. */
struct slot *slots_find(const struct slots *slots, struct snapshot_id id, struct part_id part);
bool slots_has_pinned(const struct slots *slots);
/* What the sealed slots hold. */
struct holdings slots_list(const struct slots *slots, struct arena *arena, int node);
uint64_t slots_bytes(const struct slots *slots);
