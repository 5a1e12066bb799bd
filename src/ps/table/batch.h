/* A batch's keys, with repeats found and the distinct ones sorted by shard. */
#pragma once

#include "ps/rules/keys.h"
#include "ps/table/floats.h"
#include "ps/table/pages.h"

#define MAX_BATCH (1U << 30)
#define NO_REPEAT UINT32_MAX

/* Start it zeroed. Its memory serves one batch after another, all for the same layout. */
struct batch {
    struct pages memory; /* a copy of the keys, and then the rest */
    size_t count, distinct;
    uint32_t *starts;  /* for each shard and one more: where its keys begin in `firsts` */
    uint32_t *firsts;  /* each distinct key's first place in the batch */
    uint32_t *repeats; /* for each place, the next with the same key, or NO_REPEAT */
};

bool batch_sort(struct batch *batch, const uint64_t *keys, size_t count, struct layout layout);
void batch_free(struct batch *batch);

static inline bool batch_has_repeats(const struct batch *batch)
{
    return batch->distinct < batch->count;
}

/* Both are for a span of the distinct keys, whose rows lie end to end in `packed`. */

/* Sums each key's rows, in their order. Columns before `kept` are the last's. */
void batch_gather(const struct batch *batch, struct span span, const float *rows, size_t width,
                  size_t kept, float *packed);
/* Copies each key's row to all its places. */
void batch_scatter(const struct batch *batch, struct span span, const float *packed, size_t width,
                   float *rows);
