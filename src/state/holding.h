/* Who has which parts of a snapshot, and whether they make it whole. */
#pragma once

#include "state/snapshot_id.h"

/* In the place of a node. */
enum {
    IN_DIRECTORY = -1,
    REJECTED = -2, /* it is no source, but a snapshot that keeps failing */
};

struct holding {
    struct snapshot_id id;
    int node;
    int world_size;
    int shared_parts;      /* how many there are, if it has them all; or 0 */
    int first_rank, ranks; /* a run of ranks' parts */
    bool is_confirmed;     /* a leader has found it whole, so it has its replicas */
};

struct holdings {
    struct holding *items;
    int count;
};

static inline void holdings_add(struct holdings *list, struct arena *arena, struct holding holding)
{
    *ARRAY_ADD(arena, list->items, list->count) = holding;
}

static inline bool holding_has(const struct holding *holding, struct part_id part)
{
    if (part.kind == PART_SHARED)
        return holding->shared_parts == part.count;
    return holding->world_size == part.count && part.index >= holding->first_rank &&
           part.index < holding->first_rank + holding->ranks;
}
