/* Prefetching batch look-up in a hash table, so that the cache misses of many keys overlap.
 *
 * Each block of keys takes two passes: one probes the index, and one visits the rows, each
 * prefetching ahead. A prefetch stalls until its address is translated, which in a virtual machine
 * takes as long as the miss itself, so only short loops keep many in flight. */
#pragma once

#include "ps/table/hash_table.h"

enum {
    LOOKUP_CACHE_BLOCKS = 64,
};

/* The row numbers that recent pulls found, so that the pushes of the same keys skip the index.
 * Start it zeroed. */
struct lookup_cache {
    uint64_t fingerprints[LOOKUP_CACHE_BLOCKS];
    size_t next;
    uint32_t numbers[LOOKUP_CACHE_BLOCKS][LOOKUP_BLOCK];
};

/* One block of a batch's keys. No row may move or be removed while it is in use. */
struct batch_lookup {
    size_t count;
    /* The candidate row for each key, or NULL. The extra entries let prefetching run past the
     * end. */
    struct sparse_row *rows[LOOKUP_BLOCK + PREFETCH_DISTANCE];
};

struct batch_lookup_request {
    const struct hash_table *rows;
    const uint64_t *keys;
    size_t count;
    struct lookup_cache *cache; /* or NULL */
    bool is_push;
};

/* Probes the block that starts at key `first`. False if there is none. */
bool batch_lookup_block(struct batch_lookup *lookup, const struct batch_lookup_request *request,
                        size_t first);

/* The candidate at `index` in the block, if it is the key's row. A key that gets NULL may still
 * have a row. `row_size` is passed so that it stays in a register. */
static inline struct sparse_row *batch_lookup_row(const struct batch_lookup *lookup, size_t index,
                                                  uint64_t key, size_t row_size)
{
    row_prefetch(lookup->rows[index + PREFETCH_DISTANCE], row_size);
    struct sparse_row *row = lookup->rows[index];
    return row && row->key == key ? row : NULL;
}
