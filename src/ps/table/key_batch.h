/* De-duplicates a batch's keys and groups the distinct ones by shard, on the client.
 *
 * A bit filter finds the few keys that may be repeated, a small hash table chains their duplicates,
 * and a counting sort groups the rest. */
#pragma once

#include "ps/rules/keys.h"
#include "ps/table/floats.h"
#include "ps/table/pages.h"

#define MAX_BATCH_KEYS (1U << 30)
#define NO_REPEAT UINT32_MAX

/* Start it zeroed. Its memory is reused from batch to batch, all for the same shard map. */
struct key_batch {
    struct pages memory; /* a copy of the keys, and then the rest */
    size_t count, distinct;
    uint32_t *starts;  /* by shard, and then the end: where its keys begin in `firsts` */
    uint32_t *firsts;  /* each distinct key's first index in the batch */
    uint32_t *repeats; /* for each index, the next with the same key, or NO_REPEAT */
};

bool key_batch_sort(struct key_batch *batch, const uint64_t *keys, size_t count,
                    struct shard_map map);
void key_batch_free(struct key_batch *batch);

static inline bool key_batch_has_repeats(const struct key_batch *batch)
{
    return batch->distinct < batch->count;
}

/* Both are for a span of the distinct keys, whose rows are contiguous in `packed`. */

/* Sums each key's rows, in their order. The first `unsummed` columns are copied from the last. */
void key_batch_gather(const struct key_batch *batch, struct index_span span, const float *rows,
                      size_t width, size_t unsummed, float *packed);
/* Copies each key's row to every index that has the key. */
void key_batch_scatter(const struct key_batch *batch, struct index_span span, const float *packed,
                       size_t width, float *rows);
