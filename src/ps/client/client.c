#include "ps/client/client.h"

#include "ps/table/dense_table.h"
#include "ps/table/sparse_table.h"

#include <stdlib.h>
#include <string.h>

/* How one request is cut into chunks. */
struct chunk_plan {
    const struct ps_client *client;
    const struct table_request *request;
    size_t width; /* of a row, or 1 for a dense table */
    size_t per_chunk;
};

bool ps_client_open(struct ps_client *client, const struct server_list *servers,
                    struct error *error)
{
    client->batch = (struct key_batch){0};
    return pipeline_open(&client->pipeline, servers, error);
}

void ps_client_close(struct ps_client *client)
{
    pipeline_close(&client->pipeline);
    key_batch_free(&client->batch);
}

static bool is_dense(const struct table_request *request)
{
    return request->operation >= OPERATION_DENSE_PULL;
}

static size_t width_of(const struct table_request *request)
{
    if (is_dense(request))
        return 1;
    return (request->sent ? table_push_width : table_pull_width)(request->table);
}

size_t table_request_floats(const struct table_request *request)
{
    return request->count * width_of(request);
}

static bool fail_not_finite(const struct table_config *table, struct error *error)
{
    return fail_invalid(error,
                        "the values for table %d hold a NaN or an infinity, or could add up to "
                        "one, so none was sent",
                        table->id);
}

bool table_request_check(const struct table_request *request, struct error *error)
{
    const struct table_config *table = request->table;
    if (is_dense(request) != (table->kind == TABLE_DENSE))
        return fail_invalid(error, "table %d is %s", table->id,
                            is_dense(request) ? "not dense" : "dense, and has no keys");
    if (!is_dense(request) && request->count > MAX_BATCH_KEYS)
        return fail_invalid(error, "a batch has %u keys at most", MAX_BATCH_KEYS);
    if (is_dense(request) && table->dim && request->count != table->dim)
        return fail_invalid(error, "dense table %d has %zu elements, not %zu", table->id,
                            table->dim, request->count);
    if (is_dense(request) && request->count > MAX_DENSE_SIZE)
        return fail_invalid(error, "a dense table has %d elements at most", MAX_DENSE_SIZE);
    if (request->sent &&
        !all_summable(request->sent, table_request_floats(request), request->summands))
        return fail_not_finite(table, error);
    return true;
}

/* A shard's span of the batch's distinct keys, or of the table's elements. */
static struct index_span shard_span(const struct chunk_plan *plan, size_t shard)
{
    const uint32_t *starts = plan->client->batch.starts;
    if (is_dense(plan->request))
        return partition_span(plan->client->pipeline.routes[shard].partition, plan->request->count);
    return (struct index_span){starts[shard], starts[shard + 1] - starts[shard]};
}

/* A shard with none of a small dense table's elements gets a request too, to learn its size. */
static size_t count_chunks(const void *context, size_t shard)
{
    const struct chunk_plan *plan = context;
    size_t count = shard_span(plan, shard).count;
    return count ? (count - 1) / plan->per_chunk + 1 : is_dense(plan->request);
}

static struct index_span chunk_span(const struct chunk_plan *plan, size_t shard, size_t chunk)
{
    struct index_span all = shard_span(plan, shard);
    size_t left = all.count - chunk * plan->per_chunk;
    return (struct index_span){all.first + chunk * plan->per_chunk,
                               left < plan->per_chunk ? left : plan->per_chunk};
}

static struct data_header header_for(const struct table_request *request, size_t count,
                                     size_t length)
{
    return (struct data_header){
        .operation = request->operation,
        .table = (uint32_t)request->table->id,
        .count = (uint32_t)count,
        .size = (uint32_t)(is_dense(request) ? request->count : table_pull_width(request->table)),
        .length = (uint32_t)length,
        .sync_worker = request->sync_worker,
        .job = request->job,
        .step = request->step};
}

static struct index_span gather_keys(const struct chunk_plan *plan, size_t shard, size_t chunk,
                                     uint64_t *keys)
{
    struct index_span span = chunk_span(plan, shard, chunk);
    const uint32_t *firsts = plan->client->batch.firsts + span.first;
    const uint64_t *given = plan->request->keys;
    for (size_t i = 0; i < span.count; i++)
        keys[i] = given[firsts[i]];
    return span;
}

static struct data_header build_rows(const void *context, size_t shard, size_t chunk, void *payload)
{
    const struct chunk_plan *plan = context;
    const struct table_request *request = plan->request;
    uint64_t *keys = payload;
    struct index_span span = gather_keys(plan, shard, chunk, keys);
    float *sums = (float *)(keys + span.count);
    if (request->sent)
        key_batch_gather(&plan->client->batch, span, request->sent, plan->width,
                         table_unsummed_columns(request->table), sums);
    return header_for(request, span.count,
                      span.count *
                          (sizeof *keys + (request->sent ? plan->width * sizeof *sums : 0)));
}

static struct data_header build_reservation(const void *context, size_t shard, size_t chunk,
                                            void *payload)
{
    const struct chunk_plan *plan = context;
    size_t count = gather_keys(plan, shard, chunk, payload).count;
    struct data_header header = header_for(plan->request, count, count * sizeof(uint64_t));
    header.operation = OPERATION_RESERVE;
    return header;
}

static struct data_header build_elements(const void *context, size_t shard, size_t chunk,
                                         void *payload)
{
    const struct table_request *request = ((const struct chunk_plan *)context)->request;
    struct index_span span = chunk_span(context, shard, chunk);
    struct data_header header =
        header_for(request, span.count, request->sent ? span.count * sizeof(float) : 0);
    header.offset = (uint32_t)(chunk * DENSE_CHUNK);
    if (request->sent)
        memcpy(payload, request->sent + span.first, header.length);
    return header;
}

static bool consume_values(const void *context, size_t shard, size_t chunk, const void *payload,
                           size_t length)
{
    const struct chunk_plan *plan = context;
    const struct key_batch *batch = &plan->client->batch;
    float *received = plan->request->received;
    struct index_span span = chunk_span(plan, shard, chunk);
    if (length != (received ? span.count * plan->width * sizeof(float) : 0))
        return false;
    if (received && is_dense(plan->request))
        memcpy(received + span.first, payload, length);
    else if (received)
        key_batch_scatter(batch, span, payload, plan->width, received);
    return true;
}

/* Finite values can still add up to an infinity. */
static bool sums_are_finite(const struct chunk_plan *plan)
{
    const struct key_batch *batch = &plan->client->batch;
    /* The send buffer is free until the call starts. */
    float *sum = data_conn_payload_to_send(&plan->client->pipeline.routes->conn, 0);
    for (size_t i = 0; key_batch_has_repeats(batch) && i < batch->distinct; i++) {
        if (batch->repeats[batch->firsts[i]] == NO_REPEAT)
            continue;
        key_batch_gather(batch, (struct index_span){i, 1}, plan->request->sent, plan->width,
                         table_unsummed_columns(plan->request->table), sum);
        if (!all_summable(sum, plan->width, plan->request->summands))
            return false;
    }
    return true;
}

/* One request that is sent to every shard. */
struct shard_broadcast {
    struct data_header header;
    const void *payload;
    struct table_stats *totals; /* where the responses are summed, or NULL */
};

static size_t one_chunk(const void *context, size_t shard)
{
    (void)context, (void)shard;
    return 1;
}

static struct data_header build_broadcast(const void *context, size_t shard, size_t chunk,
                                          void *payload)
{
    (void)shard, (void)chunk;
    const struct shard_broadcast *broadcast = context;
    if (broadcast->header.length)
        memcpy(payload, broadcast->payload, broadcast->header.length);
    return broadcast->header;
}

static bool consume_totals(const void *context, size_t shard, size_t chunk, const void *payload,
                           size_t length)
{
    (void)shard, (void)chunk;
    struct table_stats *totals = ((const struct shard_broadcast *)context)->totals;
    const struct table_stats *part = payload;
    if (length != (totals ? sizeof *part : 0))
        return false;
    if (!totals)
        return true;
    totals->rows += part->rows;
    totals->embedx_rows += part->embedx_rows;
    totals->bytes += part->bytes;
    totals->evicted += part->evicted;
    if (part->dense_size)
        totals->dense_size = part->dense_size;
    return true;
}

static bool send_to_all_shards(struct ps_client *client, struct shard_broadcast broadcast,
                               struct error *error)
{
    struct pipeline_call call = {.count_chunks = one_chunk,
                                 .build = build_broadcast,
                                 .consume = consume_totals,
                                 .context = &broadcast};
    return pipeline_execute(&client->pipeline, &call, error);
}

static bool run_chunks(struct ps_client *client, const struct chunk_plan *plan,
                       chunk_builder *build, struct error *error)
{
    struct pipeline_call call = {
        .count_chunks = count_chunks, .build = build, .consume = consume_values, .context = plan};
    return pipeline_execute(&client->pipeline, &call, error);
}

/* Reserves the rows on every shard first, so that a full table applies no part of the push. */
static bool push_all_or_none(struct ps_client *client, const struct chunk_plan *plan,
                             struct error *error)
{
    if (!run_chunks(client, plan, build_reservation, error) ||
        !run_chunks(client, plan, build_rows, error)) {
        struct shard_broadcast release = {.header.operation = OPERATION_RELEASE};
        if (!client->pipeline.is_broken)
            send_to_all_shards(client, release, &(struct error){0});
        return false;
    }
    return true;
}

/* A single chunk is applied or refused whole, unless it is buffered for a sync step and another
 * push could take its room. */
static bool needs_reservation(const struct chunk_plan *plan)
{
    const struct pipeline *pipeline = &plan->client->pipeline;
    size_t chunks = plan->request->sync_worker ? 1 : 0;
    if (!plan->request->sent || !pipeline->can_be_full)
        return false;
    for (size_t shard = 0; shard < pipeline->shards; shard++)
        chunks += count_chunks(plan, shard);
    return chunks > 1;
}

bool ps_client_execute(struct ps_client *client, const struct table_request *request,
                       struct error *error)
{
    struct pipeline *pipeline = &client->pipeline;
    struct chunk_plan plan = {
        .client = client, .request = request, .width = width_of(request), .per_chunk = DENSE_CHUNK};
    if (!table_request_check(request, error))
        return false;
    if (is_dense(request))
        return run_chunks(client, &plan, build_elements, error);
    /* A pull is cut where its push will be, so that the push hits the shard's look-up cache. */
    size_t row_bytes = sizeof(uint64_t) + table_push_width(request->table) * sizeof(float);
    plan.per_chunk = CHUNK_BYTES / row_bytes ? CHUNK_BYTES / row_bytes : 1;
    if (!key_batch_sort(&client->batch, request->keys, request->count,
                        (struct shard_map){.servers = (uint32_t)pipeline->servers.count,
                                           .first_shard = pipeline->first_shard}))
        return fail(error, ERROR_FAILED, "out of memory for a batch of %zu keys", request->count);
    if (request->sent && !sums_are_finite(&plan))
        return fail_not_finite(request->table, error);
    if (needs_reservation(&plan))
        return push_all_or_none(client, &plan, error);
    return run_chunks(client, &plan, build_rows, error);
}

bool ps_statistics(struct ps_client *client, const struct table_config *table,
                   struct table_stats *totals, struct error *error)
{
    struct data_header header = {.operation = OPERATION_STATISTICS, .table = (uint32_t)table->id};
    *totals = (struct table_stats){0};
    return send_to_all_shards(client, (struct shard_broadcast){.header = header, .totals = totals},
                              error);
}

/* ---- The pool ---- */

void client_pool_init(struct client_pool *pool, const struct server_list *servers)
{
    *pool = (struct client_pool){.servers = servers};
    pthread_mutex_init(&pool->lock, NULL);
}

static struct ps_client *take_idle(struct client_pool *pool)
{
    pthread_mutex_lock(&pool->lock);
    struct ps_client *client = pool->idle;
    if (client)
        pool->idle = client->next;
    pthread_mutex_unlock(&pool->lock);
    return client;
}

static void discard(struct ps_client *client)
{
    ps_client_close(client);
    free(client);
}

void client_pool_drain(struct client_pool *pool)
{
    for (struct ps_client *client; (client = take_idle(pool));)
        discard(client);
}

static struct ps_client *borrow(struct client_pool *pool, struct error *error)
{
    struct ps_client *client = take_idle(pool);
    if (client)
        return client;
    client = xcalloc(1, sizeof *client);
    if (ps_client_open(client, pool->servers, error))
        return client;
    free(client);
    return NULL;
}

/* Returns `result`. A client that failed in the middle of a call is not reused. */
static bool release(struct client_pool *pool, struct ps_client *client, bool result)
{
    if (client->pipeline.is_broken) {
        discard(client);
        return result;
    }
    pthread_mutex_lock(&pool->lock);
    client->next = pool->idle;
    pool->idle = client;
    pthread_mutex_unlock(&pool->lock);
    return result;
}

bool client_pool_connect(struct client_pool *pool, struct error *error)
{
    struct ps_client *client = borrow(pool, error);
    if (!client)
        return false;
    return release(pool, client, true);
}

bool client_pool_perform(struct client_pool *pool, struct table_request request,
                         struct error *error)
{
    struct ps_client *client = borrow(pool, error);
    if (!client)
        return false;
    return release(pool, client, ps_client_execute(client, &request, error));
}

bool client_pool_apply(struct client_pool *pool, const struct barrier_reply *step,
                       struct error *error)
{
    struct ps_client *client = borrow(pool, error);
    if (!client)
        return false;
    struct data_header header = {.operation = OPERATION_APPLY,
                                 .count = (uint32_t)step->participants,
                                 .size = (uint32_t)step->step,
                                 .job = (uint32_t)step->job,
                                 .length = (uint32_t)step->absent_count * sizeof *step->absent};
    struct shard_broadcast apply = {.header = header, .payload = step->absent};
    return release(pool, client, send_to_all_shards(client, apply, error));
}

bool client_pool_statistics(struct client_pool *pool, const struct table_config *table,
                            struct table_stats *totals, struct error *error)
{
    struct ps_client *client = borrow(pool, error);
    if (!client)
        return false;
    return release(pool, client, ps_statistics(client, table, totals, error));
}
