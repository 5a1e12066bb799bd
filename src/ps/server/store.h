/* One shard's part of every table. It does no I/O. */
#pragma once

#include "ps/table/batch.h"
#include "ps/table/dense.h"
#include "ps/table/shard.h"
#include "ps/table/tally.h"
#include "ps/wire/link.h"

#include <pthread.h>

/* The pushes of a sync step, until all workers have ended it. */
struct held {
    struct buffer *requests; /* by worker: each header, and then its payload */
    size_t workers;
    struct tally *tallies; /* by table */
    struct batch batch;
    uint32_t last_job, last_step;
    struct error last_outcome;
};

struct store_setup {
    const struct ps_config *config;
    struct share share;
    struct shard_limit limit; /* for each sparse table */
    /* Optional. A dense table has got its first values. */
    void (*on_dense_values)(void *context);
    void *context;
};

struct store {
    struct store_setup setup;
    /* Its keeper holds it for each request, so that a save can copy a few rows in between. */
    pthread_mutex_t lock;
    struct shard *sparse; /* by the table's place in the configuration, as `dense` is */
    struct dense_part *dense;
    struct held held;
    struct recent_runs *recent;
    uint64_t pulled_keys, pushed_keys;
};

void store_init(struct store *store, struct store_setup setup);
void store_free(struct store *store);

static inline size_t store_place(const struct store *store, const struct table_config *table)
{
    return (size_t)(table - store->setup.config->tables);
}

void store_note_dense_values(const struct store *store, struct dense_part *part);

/* Exchanges a table with that of another store with the same setup. */
void store_swap_table(struct store *store, struct store *other, size_t place);
