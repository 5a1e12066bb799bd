/* One partition of a sparse table, plain or CTR: pull and push on a hash table, with the table's
 * optimiser and memory limit. It is for one thread at a time, and does no I/O. */
#pragma once

#include "ps/rules/keys.h"
#include "ps/table/batch_lookup.h"
#include "ps/table/ctr.h"

enum {
    MAX_EPOCH = 0xffffff
};

struct table_limit {
    size_t bytes; /* 0 for none */
    bool evicts;  /* the least used rows, instead of refusing new ones */
};

struct sparse_table {
    const struct table_config *config;
    struct hash_table rows;
    struct lookup_cache *cache; /* optional, and may be shared with the shard's other tables */
    sparse_update *update;
    struct ctr_pool ctr;
    size_t max_rows;
    size_t reserved; /* rows set aside for pushes that are on their way */
    bool evicts;
    uint32_t epoch; /* stamped on each row that changes; a save begins a new one */
    /* Changes whenever a row is dropped. While it is the same, an incremental save needs only the
     * rows with a later epoch. */
    uint64_t incarnation;
    uint64_t evicted;
};

/* The floats for each key. */
size_t table_pull_width(const struct table_config *config);
size_t table_push_width(const struct table_config *config);

/* The leading columns of a push that are not summed: a CTR push may begin with its slot. */
static inline size_t table_unsummed_columns(const struct table_config *config)
{
    return table_push_width(config) - table_pull_width(config);
}

void sparse_table_init(struct sparse_table *sparse, const struct table_config *config,
                       struct table_limit limit);
/* Leaves it empty, and ready for use. */
void sparse_table_clear(struct sparse_table *sparse);

/* Ensures that a pull or push of these keys can create their rows. It changes no row. */
bool sparse_table_make_room(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                            struct error *error);

/* The same for a later push. Adds the rows that it sets aside to `*reserved` and to the table's. */
bool sparse_table_reserve(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                          size_t *reserved, struct error *error);

/* Creates no row: an unknown key reads as it would when new, which in a CTR table is as zeros. */
void sparse_table_peek(const struct sparse_table *sparse, const uint64_t *keys, size_t count,
                       float *values);

/* These two need sparse_table_make_room() first. A pull creates rows only in a plain table. A key
 * that is pushed twice takes two steps. In a CTR table, key 0 is padding. */
void sparse_table_pull(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                       float *values);
void sparse_table_push(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                       const float *gradients);

/* Adds to the weights of a plain table, bypassing the optimiser. It needs room too. */
void sparse_table_add(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                      const float *amounts);

/* Adds a row for a key that has none, by eviction if the table is full. Its values are not set. */
uint32_t sparse_table_add_row(struct sparse_table *sparse, uint64_t key);

/* Returns the epoch that has ended. */
uint32_t sparse_table_begin_epoch(struct sparse_table *sparse);

static inline void sparse_table_mark_written(const struct sparse_table *sparse,
                                             struct sparse_row *row)
{
    row->written = sparse->epoch & MAX_EPOCH;
}

/* Decays at most `count` rows of a CTR table from row `*next` on, and deletes those that fall below
 * the thresholds. Returns whether any are left to do. */
bool sparse_table_shrink(struct sparse_table *sparse, uint32_t *next, size_t count);

size_t sparse_table_bytes(const struct sparse_table *sparse);
