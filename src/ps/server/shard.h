/* A shard: one partition of every table, and the execution of data requests on it. It does no I/O.
 * Its I/O thread holds the lock for each request, so an admin request can work on a few rows in
 * between.
 *
 * In sync mode, pushes are buffered until the step is applied. They are then summed in the order of
 * their workers, so that the result does not depend on the order of arrival. */
#pragma once

#include "ps/table/accumulator.h"
#include "ps/table/dense_table.h"
#include "ps/table/key_batch.h"
#include "ps/table/sparse_table.h"
#include "ps/wire/data_conn.h"

#include <pthread.h>

enum {
    ENDED_JOBS_REMEMBERED = 16
};

/* The buffered pushes of a sync step, until all workers have ended it. */
struct sync_step {
    struct buffer *requests; /* by worker: each header, and then its payload */
    size_t workers;
    size_t *reserved;                 /* rows that are set aside for them, by table */
    struct accumulator *accumulators; /* by table */
    struct key_batch batch;
    uint32_t job, last_step;
    struct error last_result;
    uint32_t ended_jobs[ENDED_JOBS_REMEMBERED];
    size_t ended_job_count; /* in total; the array is a ring */
};

struct shard_setup {
    const struct ps_config *config;
    struct partition partition;
    struct table_limit limit; /* for each sparse table */
    bool outlives_jobs;
};

struct shard {
    struct shard_setup setup;
    pthread_mutex_t lock;
    struct sparse_table *sparse; /* by the table's index in the configuration, as `dense` is */
    struct dense_table *dense;
    struct sync_step sync;
    struct lookup_cache *cache;
    uint64_t pulled_keys, pushed_keys;
    /* What requests have done since the I/O thread last reset these. */
    bool has_changed, has_first_dense_values;
};

void shard_init(struct shard *shard, struct shard_setup setup);
void shard_free(struct shard *shard);

/* Swaps a table with that of another shard with the same setup. */
void shard_swap_table(struct shard *shard, struct shard *other, size_t table_index);

/* Whether executing it twice would differ from executing it once. */
bool operation_changes_rows(uint32_t operation);

/* Rows that a client has reserved for its next push. */
struct row_reservation {
    size_t table_index;
    size_t rows;
};

/* Executes a request, and writes the response's payload, of up to MAX_PAYLOAD_BYTES, and its
 * length. A request that is refused has changed nothing. `reservation` is the client's. */
bool shard_serve(struct shard *shard, struct row_reservation *reservation,
                 const struct data_header *request, const void *payload, void *response,
                 uint32_t *length, struct error *error);

void shard_release(struct shard *shard, struct row_reservation *reservation);

/* The bytes that a buffered push takes in `struct sync_step`. */
size_t buffered_push_size(const struct data_header *request);
