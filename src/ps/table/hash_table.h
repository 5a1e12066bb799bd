/* A hash table from 64-bit keys to rows of one size, for one thread.
 *
 * The rows are one dense array, so a scan runs at memory speed. The index beside it uses open
 * addressing with linear probing. Each 4-byte slot has a row's number and a tag of as many hash
 * bits as fit, and a probe compares a cache line of slots at once. Deletion shifts slots back and
 * leaves no tombstone. Rehashing is incremental: each insertion builds a little of the larger index
 * while the old one serves, so growth has no pause. Eviction is CLOCK with a use count. */
#pragma once

#include "ps/table/pages.h"

#include <stdint.h>

#define NO_ROW UINT32_MAX

enum {
    /* Leaves a slot two bits of the hash. */
    MAX_ROWS = 1 << 29,
    CACHE_LINE = 64,
    /* Rows that are rehashed together, with their slots prefetched. */
    REHASH_BATCH = 64,
    /* How many keys ahead to prefetch, to cover one memory latency. */
    PREFETCH_DISTANCE = 16,
    /* Keys that are looked up together. */
    LOOKUP_BLOCK = 1024,
};

/* Aligned as a float is, so that no row is padded. */
typedef uint64_t packed_key __attribute__((aligned(4)));

struct sparse_row {
    packed_key key;
    uint32_t written : 24;  /* the epoch of its last change, for incremental saves */
    uint32_t use_count : 8; /* rises with use, and is halved as the clock hand passes */
    float values[];
};

struct hash_index {
    struct pages slots;
    uint32_t size;
    uint32_t number_mask; /* the low bits of a slot, which hold the row's number + 1 */
};

struct hash_table {
    size_t row_size;
    struct pages memory;
    uint32_t count;
    struct hash_index index;

    struct hash_index next_index; /* while rehashing */
    size_t prefaulted;            /* bytes of it that have been faulted in */
    uint32_t rehashed;            /* rows that it has so far */

    uint32_t clock_hand; /* where eviction continues */
};

void hash_table_init(struct hash_table *table, size_t floats);
void hash_table_free(struct hash_table *table);

static inline struct sparse_row *hash_table_row(const struct hash_table *table, uint32_t number)
{
    return (struct sparse_row *)(table->memory.start + number * table->row_size);
}

uint32_t hash_table_find(const struct hash_table *table, uint64_t key);

/* Prefetches the key's first cache line of slots. */
void hash_table_prefetch(const struct hash_table *table, uint64_t key);

/* For each of up to LOOKUP_BLOCK keys, the first row whose tag matches, or NO_ROW if the key is
 * absent. It reads no row, so the caller must compare the key. */
void hash_table_probe(const struct hash_table *table, const uint64_t *keys, size_t count,
                      uint32_t *numbers);

static inline void row_prefetch(const struct sparse_row *row, size_t row_size)
{
    const char *start = (const char *)row;
    if (!row)
        return;
    __builtin_prefetch(start);
    __builtin_prefetch(start + row_size - 1);
    for (size_t offset = CACHE_LINE; offset + CACHE_LINE / 4 < row_size; offset += CACHE_LINE)
        __builtin_prefetch(start + offset);
}

/* Makes room for `more` rows. It invalidates pointers to rows. */
bool hash_table_reserve(struct hash_table *table, size_t more);
/* The key must be absent, and room reserved. The row's values are not set. */
uint32_t hash_table_add(struct hash_table *table, uint64_t key);

/* The last row takes the number of the one that is removed. */
void hash_table_remove(struct hash_table *table, uint32_t number);
/* Gives back the memory of removed rows. */
void hash_table_trim(struct hash_table *table);

/* Chooses a row to evict. The table must not be empty. */
uint32_t hash_table_pick_victim(struct hash_table *table);
/* Gives a row to another key, which must be absent. No other row moves. */
void hash_table_rekey(struct hash_table *table, uint32_t number, uint64_t key);

/* The memory in use, without reserved room that was never touched. */
size_t hash_table_bytes(const struct hash_table *table);
