#include "ps/server/shard.h"

#include "ps/config/table_fields.h"

#include <stdlib.h>
#include <string.h>

void shard_init(struct shard *shard, struct shard_setup setup)
{
    size_t count = (size_t)setup.config->table_count;
    *shard = (struct shard){.setup = setup};
    pthread_mutex_init(&shard->lock, NULL);
    shard->sparse = xcalloc(count, sizeof *shard->sparse);
    shard->dense = xcalloc(count, sizeof *shard->dense);
    shard->sync.accumulators = xcalloc(count, sizeof *shard->sync.accumulators);
    shard->sync.reserved = xcalloc(count, sizeof *shard->sync.reserved);
    shard->cache = xcalloc(1, sizeof *shard->cache);
    for (size_t i = 0; i < count; i++) {
        if (setup.config->tables[i].kind != TABLE_DENSE)
            sparse_table_init(&shard->sparse[i], &setup.config->tables[i], setup.limit);
        shard->sparse[i].cache = shard->cache;
    }
}

void shard_free(struct shard *shard)
{
    for (int i = 0; i < shard->setup.config->table_count; i++) {
        sparse_table_clear(&shard->sparse[i]);
        dense_table_free(&shard->dense[i]);
        accumulator_free(&shard->sync.accumulators[i]);
    }
    for (size_t i = 0; i < shard->sync.workers; i++)
        buffer_free(&shard->sync.requests[i]);
    key_batch_free(&shard->sync.batch);
    free(shard->sync.requests);
    free(shard->sync.accumulators);
    free(shard->sync.reserved);
    free(shard->cache);
    free(shard->sparse);
    free(shard->dense);
    pthread_mutex_destroy(&shard->lock);
}

void shard_swap_table(struct shard *shard, struct shard *other, size_t table_index)
{
    struct sparse_table sparse = shard->sparse[table_index];
    struct dense_table dense = shard->dense[table_index];
    shard->sparse[table_index] = other->sparse[table_index];
    shard->dense[table_index] = other->dense[table_index];
    other->sparse[table_index] = sparse;
    other->dense[table_index] = dense;
    shard->sparse[table_index].reserved = sparse.reserved;
    shard->sparse[table_index].cache = shard->cache;
    other->sparse[table_index].cache = other->cache;
}

static void mark_dense_written(struct shard *shard, struct dense_table *dense, bool is_trained)
{
    shard->has_changed = true;
    shard->has_first_dense_values |= !dense->has_values;
    dense->has_values = true;
    dense->is_trained |= is_trained && shard->setup.outlives_jobs;
}

/* ---- Sync steps ---- */

enum {
    MAX_BUFFERED_BYTES = 1 << 30, /* for each worker */
    ALIGNMENT = sizeof(uint64_t),
};

size_t buffered_push_size(const struct data_header *request)
{
    return sizeof *request + ((size_t)request->length + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
}

/* Steps count up to INT_MAX, and then from 1 again. */
static bool is_later(uint32_t step, uint32_t other)
{
    int64_t distance = ((int64_t)step - other + INT32_MAX) % INT32_MAX;
    return distance > 0 && distance < INT32_MAX / 2;
}

static void release_rows(struct shard *shard)
{
    for (int i = 0; i < shard->setup.config->table_count; i++) {
        shard->sparse[i].reserved -= shard->sync.reserved[i];
        shard->sync.reserved[i] = 0;
    }
}

/* Drops what an earlier job has buffered, since a server may outlive one that died in the middle of
 * a step. Refuses a request from such a job. */
static bool sync_join_job(struct shard *shard, const struct data_header *request,
                          struct error *error)
{
    struct sync_step *step = &shard->sync;
    if (request->job == step->job)
        return true;
    for (size_t i = 0; i < step->ended_job_count && i < ENDED_JOBS_REMEMBERED; i++)
        if (step->ended_jobs[i] == request->job)
            return fail(error, ERROR_FAILED, "a later job has replaced this one");
    if (step->workers > 0)
        step->ended_jobs[step->ended_job_count++ % ENDED_JOBS_REMEMBERED] = step->job;
    for (size_t worker = 0; worker < step->workers; worker++)
        buffer_free(&step->requests[worker]);
    release_rows(shard);
    step->job = request->job;
    step->last_step = request->step;
    step->last_result.kind = 0;
    return true;
}

/* Buffers a push that has been checked. */
static bool sync_buffer_push(struct shard *shard, const struct data_header *request,
                             const void *payload, struct error *error)
{
    struct sync_step *step = &shard->sync;
    if (request->sync_worker > MAX_TRAINERS)
        return fail_invalid(error, "a job has %d workers at most", MAX_TRAINERS);
    if (!sync_join_job(shard, request, error))
        return false;
    if (is_later(request->step, step->last_step)) {
        step->last_step = request->step;
        step->last_result.kind = 0;
    }
    if (request->sync_worker > step->workers) {
        step->requests = xrealloc(step->requests, request->sync_worker * sizeof *step->requests);
        while (step->workers < request->sync_worker)
            step->requests[step->workers++] = (struct buffer){0};
    }
    struct buffer *requests = &step->requests[request->sync_worker - 1];
    if (requests->length > MAX_BUFFERED_BYTES)
        return fail(error, ERROR_FAILED, "a worker's step may bring 1 GiB to each thread at most");
    char *copy = buffer_extend(requests, buffered_push_size(request));
    memset(copy + buffered_push_size(request) - ALIGNMENT, 0, ALIGNMENT);
    memcpy(copy, request, sizeof *request);
    memcpy(copy + sizeof *request, payload, request->length);
    shard->has_changed = true;
    return true;
}

static void accumulate_request(struct shard *shard, const struct data_header *request)
{
    const struct table_config *table = config_find_table(shard->setup.config, (int)request->table);
    size_t table_index = (size_t)(table - shard->setup.config->tables);
    struct accumulator *accumulator = &shard->sync.accumulators[table_index];
    const struct dense_table *dense = &shard->dense[table_index];
    const uint64_t *keys = (const uint64_t *)(request + 1);
    if (table->kind != TABLE_DENSE)
        accumulator_add_rows(accumulator, keys, request->count,
                             (const float *)(keys + request->count), table_push_width(table));
    else if (dense->size == request->size) /* a load may have come in between */
        accumulator_add_elements(accumulator, dense->span.count,
                                 (struct index_span){request->offset, request->count},
                                 (const float *)(request + 1));
}

static void accumulate_workers(struct shard *shard, const uint32_t *absent, size_t absent_count)
{
    struct sync_step *step = &shard->sync;
    /* A worker that died while sending has left part of a step. */
    for (size_t i = 0; i < absent_count; i++)
        if (absent[i] < step->workers)
            step->requests[absent[i]].length = 0;
    for (size_t worker = 0; worker < step->workers; worker++) {
        struct buffer *requests = &step->requests[worker];
        for (size_t at = 0; at < requests->length;) {
            const struct data_header *request = (const struct data_header *)(requests->data + at);
            accumulate_request(shard, request);
            at += buffered_push_size(request);
        }
        requests->length = 0;
    }
}

/* A CTR push brings its own count of examples, so there the sum is what is wanted. */
static bool average_table(struct shard *shard, size_t table_index, float workers,
                          struct error *error)
{
    const struct table_config *table = &shard->setup.config->tables[table_index];
    struct accumulator *accumulator = &shard->sync.accumulators[table_index];
    if (!accumulator_merge(accumulator, &shard->sync.batch, table, error))
        return false;
    size_t count;
    float *values = accumulator_values(accumulator, &count);
    for (size_t i = 0; table->kind != TABLE_CTR && i < count; i++)
        values[i] /= workers;
    const uint64_t *keys = accumulator_keys(accumulator, &count);
    if (table->kind == TABLE_DENSE)
        return true;
    return sparse_table_make_room(&shard->sparse[table_index], keys, count, error);
}

static void apply_table(struct shard *shard, size_t table_index)
{
    shard->has_changed = true;
    const struct accumulator *accumulator = &shard->sync.accumulators[table_index];
    size_t count;
    const float *values = accumulator_values(accumulator, &count);
    const uint64_t *keys = accumulator_keys(accumulator, &count);
    if (shard->setup.config->tables[table_index].kind != TABLE_DENSE) {
        sparse_table_push(&shard->sparse[table_index], keys, count, values);
        return;
    }
    mark_dense_written(shard, &shard->dense[table_index], true);
    dense_update(&shard->dense[table_index], values);
}

/* A table that is refused does not keep the others from their step. */
static void apply_tables(struct shard *shard, float workers, struct error *result)
{
    struct accumulator *accumulators = shard->sync.accumulators;
    struct error later;
    result->kind = 0;
    release_rows(shard);
    for (size_t i = 0; i < (size_t)shard->setup.config->table_count; i++) {
        if (accumulators[i].is_used &&
            average_table(shard, i, workers, result->kind ? &later : result))
            apply_table(shard, i);
        accumulator_reset(&accumulators[i]);
    }
}

/* Every worker of a step sends this. The first one applies the step, and the others get its result.
 * One from an earlier step or job does nothing. */
static bool sync_apply_step(struct shard *shard, const struct data_header *request,
                            const void *payload, struct error *error)
{
    struct sync_step *step = &shard->sync;
    if (request->count == 0)
        return fail_invalid(error, "a step needs a worker");
    if (request->job != step->job)
        return true;
    if (is_later(request->size, step->last_step)) {
        step->last_step = request->size;
        accumulate_workers(shard, payload, request->length / sizeof(uint32_t));
        apply_tables(shard, (float)request->count, &step->last_result);
    }
    if (request->size == step->last_step && step->last_result.kind)
        return fail(error, step->last_result.kind, "%s", step->last_result.message);
    return true;
}

/* ---- Requests ---- */

struct shard_call {
    struct shard *shard;
    struct row_reservation *reservation;
    const struct data_header *request;
    const struct table_config *table;
    size_t table_index;
    struct sparse_table *sparse; /* that table, as one of these two */
    struct dense_table *dense;
    const void *payload;
    void *response;
    uint32_t *length; /* of the response */
    struct error *error;
};

bool operation_changes_rows(uint32_t operation)
{
    return operation >= OPERATION_PUSH && operation <= OPERATION_DENSE_INITIALISE &&
           operation != OPERATION_DENSE_PULL;
}

static bool fail_wrong_shape(const struct shard_call *call)
{
    struct arena arena = {0};
    error_set(call->error, ERROR_INVALID,
              "its table %d is %s, and does not suit a request of width %u; give servers and "
              "workers the same tables",
              call->table->id, table_summary(&arena, call->table), call->request->size);
    arena_free(&arena);
    return false;
}

static bool check_gradients(const struct shard_call *call, const float *values, size_t count)
{
    if (!all_finite(values, count))
        return fail_invalid(call->error, "a push to table %d holds a NaN or an infinity",
                            call->table->id);
    return true;
}

void shard_release(struct shard *shard, struct row_reservation *reservation)
{
    shard->sparse[reservation->table_index].reserved -= reservation->rows;
    reservation->rows = 0;
}

static bool serve_reservation(const struct shard_call *call)
{
    const struct data_header *request = call->request;
    if (call->table->kind == TABLE_DENSE || request->size != table_pull_width(call->table) ||
        request->length != request->count * sizeof(uint64_t))
        return fail_wrong_shape(call);
    if (request->sync_worker && !sync_join_job(call->shard, request, call->error))
        return false;
    if (call->reservation->table_index != call->table_index)
        shard_release(call->shard, call->reservation);
    call->reservation->table_index = call->table_index;
    return sparse_table_reserve(call->sparse, call->payload, request->count,
                                &call->reservation->rows, call->error);
}

static bool change_rows(const struct shard_call *call, const uint64_t *keys, const float *values)
{
    const struct data_header *request = call->request;
    if (!sparse_table_make_room(call->sparse, keys, request->count, call->error))
        return false;
    call->shard->pushed_keys += request->count;
    if (request->operation == OPERATION_PUSH && request->sync_worker)
        return sync_buffer_push(call->shard, request, call->payload, call->error);
    if (request->operation == OPERATION_PUSH)
        sparse_table_push(call->sparse, keys, request->count, values);
    else
        sparse_table_add(call->sparse, keys, request->count, values);
    call->shard->has_changed = true;
    return true;
}

/* A push may use the rows that its client has reserved. A buffered push keeps them for its step. */
static bool change_reserved_rows(const struct shard_call *call, const uint64_t *keys,
                                 const float *values)
{
    struct sparse_table *sparse = call->sparse;
    size_t rows = call->reservation->table_index == call->table_index ? call->reservation->rows : 0;
    size_t count_before = sparse->rows.count;
    shard_release(call->shard, call->reservation);
    if (!change_rows(call, keys, values))
        return false;
    size_t created = sparse->rows.count - count_before;
    rows -= created < rows ? created : rows;
    if (!call->request->ends_call)
        *call->reservation =
            (struct row_reservation){.table_index = call->table_index, .rows = rows};
    else if (call->request->operation == OPERATION_PUSH && call->request->sync_worker)
        call->shard->sync.reserved[call->table_index] += rows;
    else
        rows = 0;
    sparse->reserved += rows;
    return true;
}

static bool serve_rows(const struct shard_call *call)
{
    const struct data_header *request = call->request;
    const uint64_t *keys = call->payload;
    enum table_kind kind = call->table->kind;
    bool has_values = request->operation >= OPERATION_PUSH;
    size_t count = request->count;
    size_t floats = count * (has_values ? table_push_width : table_pull_width)(call->table);
    size_t bytes = floats * sizeof(float);
    if (kind == TABLE_DENSE || (kind == TABLE_CTR && request->operation == OPERATION_ADD) ||
        request->size != table_pull_width(call->table) || bytes > MAX_PAYLOAD_BYTES ||
        request->length != count * sizeof *keys + (has_values ? bytes : 0))
        return fail_wrong_shape(call);
    if (has_values) {
        const float *values = (const float *)(keys + count);
        if (!check_gradients(call, values, floats))
            return false;
        return change_reserved_rows(call, keys, values);
    }
    bool creates = request->operation == OPERATION_PULL && kind == TABLE_SPARSE;
    if (creates && !sparse_table_make_room(call->sparse, keys, count, call->error))
        return false;
    *call->length = (uint32_t)bytes;
    call->shard->pulled_keys += count;
    if (creates)
        sparse_table_pull(call->sparse, keys, count, call->response);
    else
        sparse_table_peek(call->sparse, keys, count, call->response);
    return true;
}

static size_t dense_size(const struct shard_call *call)
{
    return call->dense->size ? call->dense->size : call->table->dim;
}

/* A table whose description gives no size takes that of its first initial values. */
static bool check_dense_size(const struct shard_call *call)
{
    size_t size = dense_size(call);
    if (size == 0 && call->request->operation < OPERATION_DENSE_SET)
        return fail_invalid(call->error,
                            "dense table %d has no size yet; set its initial values first",
                            call->table->id);
    if (size == 0 && (call->request->size == 0 || call->request->size > MAX_DENSE_SIZE))
        return fail_invalid(call->error, "a dense table has from 1 to %d elements", MAX_DENSE_SIZE);
    if (size != 0 && size != call->request->size)
        return fail_invalid(call->error, "dense table %d has %zu elements, not %u", call->table->id,
                            size, call->request->size);
    return true;
}

static void change_elements(const struct shard_call *call)
{
    const struct data_header *request = call->request;
    struct dense_table *dense = call->dense;
    float *weights = dense_weights(dense) + request->offset;
    const float *values = call->payload;
    bool initialises = request->operation == OPERATION_DENSE_INITIALISE;
    if (initialises && dense->is_trained)
        return;
    mark_dense_written(call->shard, dense, !initialises);
    if (request->operation == OPERATION_DENSE_PUSH)
        dense_update_chunk(dense, request->offset, values);
    else if (request->operation == OPERATION_DENSE_ADD)
        for (size_t i = 0; i < request->count; i++)
            weights[i] += values[i];
    else
        memcpy(weights, values, request->length);
}

static bool serve_elements(const struct shard_call *call)
{
    const struct data_header *request = call->request;
    struct partition partition = call->shard->setup.partition;
    bool pulls = request->operation == OPERATION_DENSE_PULL;
    if (call->table->kind != TABLE_DENSE)
        return fail_wrong_shape(call);
    if (!check_dense_size(call))
        return false;
    size_t count = partition_span(partition, request->size).count;
    size_t bytes = request->count * sizeof(float);
    if (request->offset > count || request->offset % DENSE_CHUNK != 0 ||
        request->count != dense_chunk_length(count, request->offset) ||
        request->length != (pulls ? 0 : bytes))
        return fail_wrong_shape(call);
    if (!check_gradients(call, call->payload, request->length / sizeof(float)))
        return false;
    if (!call->dense->size &&
        !dense_table_init(call->dense, call->table, request->size, partition, call->error))
        return false;
    *call->length = pulls ? (uint32_t)bytes : 0;
    if (request->operation == OPERATION_DENSE_PUSH && request->sync_worker)
        return sync_buffer_push(call->shard, request, call->payload, call->error);
    if (pulls)
        memcpy(call->response, dense_weights(call->dense) + request->offset, bytes);
    else
        change_elements(call);
    return true;
}

static bool serve_statistics(const struct shard_call *call)
{
    const struct sparse_table *sparse = call->sparse;
    struct table_stats statistics = {.rows = sparse->rows.count,
                                     .embedx_rows = sparse->ctr.count,
                                     .bytes = sparse_table_bytes(sparse) + call->dense->memory.size,
                                     .evicted = sparse->evicted,
                                     .dense_size =
                                         call->table->kind == TABLE_DENSE ? dense_size(call) : 0};
    memcpy(call->response, &statistics, sizeof statistics);
    *call->length = sizeof statistics;
    return true;
}

bool shard_serve(struct shard *shard, struct row_reservation *reservation,
                 const struct data_header *request, const void *payload, void *response,
                 uint32_t *length, struct error *error)
{
    uint32_t operation = request->operation;
    *length = 0;
    if (operation == OPERATION_APPLY)
        return sync_apply_step(shard, request, payload, error);
    if (operation == OPERATION_RELEASE) {
        shard_release(shard, reservation);
        return true;
    }
    const struct table_config *table = config_find_table(shard->setup.config, (int)request->table);
    if (!table)
        return fail_invalid(error, "it has no table %u; give servers and workers the same tables",
                            request->table);
    size_t table_index = (size_t)(table - shard->setup.config->tables);
    struct shard_call call = {.shard = shard,
                              .reservation = reservation,
                              .request = request,
                              .table = table,
                              .table_index = table_index,
                              .sparse = &shard->sparse[table_index],
                              .dense = &shard->dense[table_index],
                              .payload = payload,
                              .response = response,
                              .length = length,
                              .error = error};
    if (operation == OPERATION_RESERVE)
        return serve_reservation(&call);
    if (operation < OPERATION_PULL || operation > OPERATION_STATISTICS)
        return fail_invalid(error, "it knows no operation %u", operation);
    if (operation == OPERATION_STATISTICS)
        return serve_statistics(&call);
    return operation <= OPERATION_ADD ? serve_rows(&call) : serve_elements(&call);
}
