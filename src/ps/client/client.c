#include "ps/client/client.h"

#include "ps/table/dense.h"
#include "ps/table/shard.h"

#include <string.h>

/* What the pieces of one request are made of. */
struct task {
    const struct ps_client *client;
    const struct request *request;
    size_t width; /* of a row, or 1 for a dense table */
    size_t in_a_piece;
};

bool ps_client_open(struct ps_client *client, const struct server_list *servers,
                    struct error *error)
{
    client->batch = (struct batch){0};
    return exchange_open(&client->exchange, servers, error);
}

void ps_client_close(struct ps_client *client)
{
    exchange_close(&client->exchange);
    batch_free(&client->batch);
}

static bool is_dense(const struct request *request)
{
    return request->operation >= OPERATION_DENSE_PULL;
}

static size_t width_of(const struct request *request)
{
    if (is_dense(request))
        return 1;
    return (request->sent ? table_push_width : table_pull_width)(request->table);
}

size_t request_floats(const struct request *request)
{
    return request->count * width_of(request);
}

static bool refuse_values(const struct table_config *table, struct error *error)
{
    return fail_invalid(
        error,
        "the values for table %d hold a NaN or an infinity, or could add up to one, so "
        "none was sent",
        table->id);
}

bool request_check(const struct request *request, struct error *error)
{
    const struct table_config *table = request->table;
    if (is_dense(request) != (table->kind == TABLE_DENSE))
        return fail_invalid(error, "table %d is %s", table->id,
                            is_dense(request) ? "not dense" : "dense, and has no keys");
    if (!is_dense(request) && request->count > MAX_BATCH)
        return fail_invalid(error, "a batch has %u keys at most", MAX_BATCH);
    if (is_dense(request) && table->dim && request->count != table->dim)
        return fail_invalid(error, "dense table %d has %zu elements, not %zu", table->id,
                            table->dim, request->count);
    if (is_dense(request) && request->count > MAX_DENSE_SIZE)
        return fail_invalid(error, "a dense table has %d elements at most", MAX_DENSE_SIZE);
    return !request->sent ||
           all_summable(request->sent, request_floats(request), request->summands) ||
           refuse_values(table, error);
}

/* Of the batch's distinct keys, or of the table's elements. */
static struct span share_of(const struct task *task, size_t shard)
{
    const uint32_t *starts = task->client->batch.starts;
    if (is_dense(task->request))
        return share_span(task->client->exchange.routes[shard].share, task->request->count);
    return (struct span){starts[shard], starts[shard + 1] - starts[shard]};
}

/* A shard that has none of a small dense table's elements is asked too, so that all know its size.
 */
static size_t count_pieces(const void *context, size_t shard)
{
    const struct task *task = context;
    size_t count = share_of(task, shard).count;
    return count ? (count - 1) / task->in_a_piece + 1 : is_dense(task->request);
}

static struct span piece_of(const struct task *task, size_t shard, size_t piece)
{
    struct span share = share_of(task, shard);
    size_t left = share.count - piece * task->in_a_piece;
    return (struct span){share.first + piece * task->in_a_piece,
                         left < task->in_a_piece ? left : task->in_a_piece};
}

static struct header header_for(const struct request *request, size_t count, size_t length)
{
    return (struct header){
        .operation = request->operation,
        .table = (uint32_t)request->table->id,
        .count = (uint32_t)count,
        .size = (uint32_t)(is_dense(request) ? request->count : table_pull_width(request->table)),
        .length = (uint32_t)length,
        .holder = request->holder,
        .job = request->job,
        .step = request->step};
}

static struct span gather_keys(const struct task *task, size_t shard, size_t piece, uint64_t *keys)
{
    struct span span = piece_of(task, shard, piece);
    const uint32_t *firsts = task->client->batch.firsts + span.first;
    const uint64_t *given = task->request->keys;
    for (size_t i = 0; i < span.count; i++)
        keys[i] = given[firsts[i]];
    return span;
}

static struct header build_rows(const void *context, size_t shard, size_t piece, void *payload)
{
    const struct task *task = context;
    const struct request *request = task->request;
    uint64_t *keys = payload;
    struct span span = gather_keys(task, shard, piece, keys);
    float *sums = (float *)(keys + span.count);
    if (request->sent)
        batch_gather(&task->client->batch, span, request->sent, task->width,
                     table_unsummed_columns(request->table), sums);
    return header_for(request, span.count,
                      span.count *
                          (sizeof *keys + (request->sent ? task->width * sizeof *sums : 0)));
}

static struct header build_reservation(const void *context, size_t shard, size_t piece,
                                       void *payload)
{
    const struct task *task = context;
    size_t count = gather_keys(task, shard, piece, payload).count;
    struct header header = header_for(task->request, count, count * sizeof(uint64_t));
    header.operation = OPERATION_RESERVE;
    return header;
}

static struct header build_elements(const void *context, size_t shard, size_t piece, void *payload)
{
    const struct request *request = ((const struct task *)context)->request;
    struct span span = piece_of(context, shard, piece);
    struct header header =
        header_for(request, span.count, request->sent ? span.count * sizeof(float) : 0);
    header.offset = (uint32_t)(piece * DENSE_PIECE);
    if (request->sent)
        memcpy(payload, request->sent + span.first, header.length);
    return header;
}

static bool take_values(const void *context, size_t shard, size_t piece, const void *payload,
                        size_t length)
{
    const struct task *task = context;
    const struct batch *batch = &task->client->batch;
    float *received = task->request->received;
    struct span span = piece_of(task, shard, piece);
    if (length != (received ? span.count * task->width * sizeof(float) : 0))
        return false;
    if (received && is_dense(task->request))
        memcpy(received + span.first, payload, length);
    else if (received)
        batch_scatter(batch, span, payload, task->width, received);
    return true;
}

/* Finite values can still add up to an infinity. */
static bool sums_are_finite(const struct task *task)
{
    const struct batch *batch = &task->client->batch;
    /* It is idle until the call. */
    float *sum = link_payload_to_send(&task->client->exchange.routes->link, 0);
    for (size_t i = 0; batch_has_repeats(batch) && i < batch->distinct; i++) {
        if (batch->repeats[batch->firsts[i]] == NO_REPEAT)
            continue;
        batch_gather(batch, (struct span){i, 1}, task->request->sent, task->width,
                     table_unsummed_columns(task->request->table), sum);
        if (!all_summable(sum, task->width, task->request->summands))
            return false;
    }
    return true;
}

/* One message, the same for every shard. */
struct circular {
    struct header header;
    const void *payload;
    struct statistics *totals; /* if it asks for them */
};

static size_t one_piece(const void *context, size_t shard)
{
    (void)context, (void)shard;
    return 1;
}

static struct header build_circular(const void *context, size_t shard, size_t piece, void *payload)
{
    (void)shard, (void)piece;
    const struct circular *circular = context;
    if (circular->header.length)
        memcpy(payload, circular->payload, circular->header.length);
    return circular->header;
}

static bool take_totals(const void *context, size_t shard, size_t piece, const void *payload,
                        size_t length)
{
    (void)shard, (void)piece;
    struct statistics *totals = ((const struct circular *)context)->totals;
    const struct statistics *part = payload;
    if (length != (totals ? sizeof *part : 0))
        return false;
    if (totals)
        *totals =
            (struct statistics){totals->rows + part->rows, totals->embedx_rows + part->embedx_rows,
                                totals->bytes + part->bytes, totals->evicted + part->evicted,
                                part->dense_size ? part->dense_size : totals->dense_size};
    return true;
}

static bool circulate(struct ps_client *client, struct circular circular, struct error *error)
{
    return exchange_run(&client->exchange,
                        &(struct call){one_piece, build_circular, take_totals, &circular}, error);
}

/* Has every shard set room aside first, so that a table that is full takes no part of the push. */
static bool push_all_or_none(struct ps_client *client, const struct task *task, struct error *error)
{
    struct exchange *exchange = &client->exchange;
    if (exchange_run(exchange, &(struct call){count_pieces, build_reservation, take_values, task},
                     error) &&
        exchange_run(exchange, &(struct call){count_pieces, build_rows, take_values, task}, error))
        return true;
    if (!exchange->is_spent)
        circulate(client, (struct circular){.header.operation = OPERATION_RELEASE},
                  &(struct error){0});
    return false;
}

/* One piece is taken or refused whole, unless it is held and its room could go to another's. */
static bool needs_reservation(const struct task *task)
{
    const struct exchange *exchange = &task->client->exchange;
    size_t pieces = task->request->holder ? 1 : 0;
    if (!task->request->sent || !exchange->can_be_full)
        return false;
    for (size_t shard = 0; shard < exchange->shards; shard++)
        pieces += count_pieces(task, shard);
    return pieces > 1;
}

bool ps_perform(struct ps_client *client, const struct request *request, struct error *error)
{
    struct exchange *exchange = &client->exchange;
    struct task task = {client, request, width_of(request), DENSE_PIECE};
    if (!request_check(request, error))
        return false;
    if (is_dense(request))
        return exchange_run(
            exchange, &(struct call){count_pieces, build_elements, take_values, &task}, error);
    /* A pull is cut where its push will be, so that the shard knows the keys again. */
    size_t row_bytes = sizeof(uint64_t) + table_push_width(request->table) * sizeof(float);
    task.in_a_piece = PIECE_BYTES / row_bytes ? PIECE_BYTES / row_bytes : 1;
    if (!batch_sort(&client->batch, request->keys, request->count,
                    (struct layout){(uint32_t)exchange->servers.count, exchange->firsts}))
        return fail(error, ERROR_FAILED, "out of memory for a batch of %zu keys", request->count);
    if (request->sent && !sums_are_finite(&task))
        return refuse_values(request->table, error);
    if (needs_reservation(&task))
        return push_all_or_none(client, &task, error);
    return exchange_run(exchange, &(struct call){count_pieces, build_rows, take_values, &task},
                        error);
}

bool ps_apply(struct ps_client *client, const struct passage *step, struct error *error)
{
    struct header header = {.operation = OPERATION_APPLY,
                            .count = (uint32_t)step->takers,
                            .size = (uint32_t)step->step,
                            .job = (uint32_t)step->job,
                            .length =
                                (uint32_t)((size_t)step->absent_count * sizeof *step->absent)};
    return circulate(client, (struct circular){header, step->absent}, error);
}

bool ps_statistics(struct ps_client *client, const struct table_config *table,
                   struct statistics *totals, struct error *error)
{
    struct header header = {.operation = OPERATION_STATISTICS, .table = (uint32_t)table->id};
    *totals = (struct statistics){0};
    return circulate(client, (struct circular){header, NULL, totals}, error);
}
