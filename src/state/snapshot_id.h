/* What names a snapshot and its parts.
 *
 * A snapshot is the training state of all ranks after one step. Each rank writes two parts of it:
 * its share of the replicated tensors, and what only that rank has. */
#pragma once

#include "base/array.h"
#include "ps/checkpoint/manifest.h"

enum {
    MAX_WORLD_SIZE = 65536,
    MAX_STATE_NODES = 2048,
    MAX_KEPT_SNAPSHOTS = 100, /* in a directory */
};

#define MAX_STEP (INT64_MAX / 4)

/* A snapshot of a later run is newer even if its step is lower, since that run has gone back. */
static inline int snapshot_compare(struct snapshot_id a, struct snapshot_id b)
{
    return a.run != b.run ? COMPARE(a.run, b.run) : COMPARE(a.step, b.step);
}

static inline bool snapshot_equal(struct snapshot_id a, struct snapshot_id b)
{
    return snapshot_compare(a, b) == 0 && a.nonce == b.nonce && a.fingerprint == b.fingerprint;
}

enum part_kind {
    PART_SHARED,
    PART_RANK,
    PART_KIND_COUNT,
};

struct part_id {
    enum part_kind kind;
    int index, count;
};

static inline bool part_equal(struct part_id a, struct part_id b)
{
    return a.kind == b.kind && a.index == b.index && a.count == b.count;
}

/* Such as "rank-3-of-8". */
static inline const char *part_name(struct arena *arena, struct part_id part)
{
    return arena_printf(arena, "%s-%d-of-%d", part.kind == PART_RANK ? "rank" : "shared",
                        part.index, part.count);
}
