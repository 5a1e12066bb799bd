#include "ps/client/client.h"

#include "ps/table/shard.h"

#include <string.h>

/* What the pieces of one call are made of. */
struct task {
    const struct ps_client *client;
    const struct table_config *table;
    enum operation operation;
    const uint64_t *keys;
    size_t width; /* of a row, or the size of a dense table */
    size_t in_a_piece;
    const float *sent;
    float *received;
    struct statistics *totals;
};

struct span {
    size_t first, count;
};

bool ps_client_open(struct ps_client *client, const struct exchange_setup *setup,
                    struct error *error)
{
    client->batch = (struct batch){0};
    return exchange_open(&client->exchange, setup, error);
}

void ps_client_close(struct ps_client *client)
{
    exchange_close(&client->exchange);
    batch_free(&client->batch);
}

/* Of the batch's distinct keys, or of the table's elements. */
static struct span share_of(const struct task *task, size_t shard)
{
    const uint32_t *starts = task->client->batch.starts;
    size_t shards = task->client->exchange.shards;
    if (task->keys)
        return (struct span){starts[shard], starts[shard + 1] - starts[shard]};
    size_t first = dense_boundary(task->width, shard, shards);
    return (struct span){first, dense_boundary(task->width, shard + 1, shards) - first};
}

static size_t count_pieces(const void *context, size_t shard)
{
    const struct task *task = context;
    return (share_of(task, shard).count + task->in_a_piece - 1) / task->in_a_piece;
}

static struct span piece_of(const struct task *task, size_t shard, size_t piece)
{
    struct span share = share_of(task, shard);
    size_t left = share.count - piece * task->in_a_piece;
    return (struct span){share.first + piece * task->in_a_piece,
                         left < task->in_a_piece ? left : task->in_a_piece};
}

static struct header header_for(const struct task *task, size_t count, size_t length)
{
    return (struct header){.operation = task->operation,
                           .table = (uint32_t)task->table->id,
                           .count = (uint32_t)count,
                           .size = (uint32_t)(task->keys ? task->table->dim : task->width),
                           .length = (uint32_t)length};
}

/* A CTR push may begin with its slot, which is no amount. */
static size_t unsummed_columns(const struct table_config *table)
{
    return table_push_width(table) - table_pull_width(table);
}

static struct header build_rows(const void *context, size_t shard, size_t piece, void *payload)
{
    const struct task *task = context;
    const struct batch *batch = &task->client->batch;
    struct span span = piece_of(task, shard, piece);
    const uint32_t *firsts = batch->firsts + span.first;
    uint64_t *keys = payload;
    float *sums = (float *)(keys + span.count);
    size_t kept = unsummed_columns(task->table);
    for (size_t i = 0; i < span.count; i++)
        keys[i] = task->keys[firsts[i]];
    for (size_t i = 0; task->sent && i < span.count; i++)
        batch_gather(batch, firsts[i], task->sent, task->width, kept, sums + i * task->width);
    return header_for(task, span.count,
                      span.count * (sizeof *keys + (task->sent ? task->width * sizeof *sums : 0)));
}

static bool take_rows(const void *context, size_t shard, size_t piece, const void *payload,
                      size_t length)
{
    const struct task *task = context;
    const struct batch *batch = &task->client->batch;
    struct span span = piece_of(task, shard, piece);
    if (length != (task->received ? span.count * task->width * sizeof(float) : 0))
        return false;
    for (size_t i = 0; task->received && i < span.count; i++)
        batch_scatter(batch, batch->firsts[span.first + i],
                      (const float *)payload + i * task->width, task->width, task->received);
    return true;
}

static bool refuse_values(const struct table_config *table, struct error *error)
{
    return refuse(error, "the values for table %d hold a NaN or an infinity, so none was sent",
                  table->id);
}

/* Finite values can still add up to an infinity. */
static bool sums_are_finite(const struct task *task, size_t count)
{
    const struct batch *batch = &task->client->batch;
    size_t distinct = batch->starts[task->client->exchange.shards];
    float *sum =
        link_payload_to_send(&task->client->exchange.routes->link); /* idle until the call */
    for (size_t i = 0; distinct < count && i < distinct; i++) {
        if (batch->repeats[batch->firsts[i]] == NO_REPEAT)
            continue;
        batch_gather(batch, batch->firsts[i], task->sent, task->width,
                     unsummed_columns(task->table), sum);
        if (!all_finite(sum, task->width))
            return false;
    }
    return true;
}

static bool run_on_rows(struct ps_client *client, struct task task, size_t count,
                        struct error *error)
{
    size_t row_bytes = sizeof(uint64_t) + task.width * sizeof(float);
    task.in_a_piece = PIECE_BYTES / row_bytes ? PIECE_BYTES / row_bytes : 1;
    if (task.table->kind == TABLE_DENSE)
        return refuse(error, "table %d is dense, and has no keys", task.table->id);
    if (count > LARGEST_BATCH)
        return refuse(error, "a batch has %u keys at most", LARGEST_BATCH);
    if (count == 0)
        return true;
    if (!exchange_is_usable(&client->exchange, error))
        return false;
    if (!batch_sort(&client->batch, task.keys, count, client->exchange.shards))
        return fail(error, STATUS_INTERNAL, "out of memory for a batch of %zu keys", count);
    if (task.sent && !(all_finite(task.sent, count * task.width) && sums_are_finite(&task, count)))
        return refuse_values(task.table, error);
    return exchange_run(&client->exchange,
                        &(struct call){count_pieces, build_rows, take_rows, &task}, error);
}

bool ps_pull(struct ps_client *client, const struct table_config *table, enum operation operation,
             struct keys keys, float *rows, struct error *error)
{
    struct task task = {client, table, operation, keys.items, table_pull_width(table)};
    task.received = rows;
    return run_on_rows(client, task, keys.count, error);
}

bool ps_push(struct ps_client *client, const struct table_config *table, struct keys keys,
             const float *gradients, struct error *error)
{
    struct task task = {
        client, table, OPERATION_PUSH, keys.items, table_push_width(table), .sent = gradients};
    return run_on_rows(client, task, keys.count, error);
}

static struct header build_elements(const void *context, size_t shard, size_t piece, void *payload)
{
    const struct task *task = context;
    struct span span = piece_of(task, shard, piece);
    struct header header =
        header_for(task, span.count, task->sent ? span.count * sizeof(float) : 0);
    header.offset = (uint32_t)(piece * DENSE_PIECE);
    if (task->sent)
        memcpy(payload, task->sent + span.first, header.length);
    return header;
}

static bool take_elements(const void *context, size_t shard, size_t piece, const void *payload,
                          size_t length)
{
    const struct task *task = context;
    struct span span = piece_of(task, shard, piece);
    if (length != (task->received ? span.count * sizeof(float) : 0))
        return false;
    if (task->received)
        memcpy(task->received + span.first, payload, length);
    return true;
}

/* A shard that has none of a small table's elements is asked too, so that all know its size. */
static size_t count_dense_pieces(const void *context, size_t shard)
{
    return count_pieces(context, shard) ? count_pieces(context, shard) : 1;
}

static bool run_on_elements(struct ps_client *client, struct task task, struct error *error)
{
    task.in_a_piece = DENSE_PIECE;
    if (task.width > LARGEST_DENSE_SIZE)
        return refuse(error, "a dense table has %d elements at most", LARGEST_DENSE_SIZE);
    if (task.sent && !all_finite(task.sent, task.width))
        return refuse_values(task.table, error);
    return exchange_run(&client->exchange,
                        &(struct call){count_dense_pieces, build_elements, take_elements, &task},
                        error);
}

bool ps_dense_pull(struct ps_client *client, const struct table_config *table, float *weights,
                   size_t size, struct error *error)
{
    struct task task = {client, table, OPERATION_DENSE_PULL, .width = size};
    task.received = weights;
    return run_on_elements(client, task, error);
}

bool ps_dense_send(struct ps_client *client, const struct table_config *table,
                   enum operation operation, const float *values, size_t size, struct error *error)
{
    return run_on_elements(
        client, (struct task){client, table, operation, .width = size, .sent = values}, error);
}

static size_t one_piece(const void *context, size_t shard)
{
    (void)context, (void)shard;
    return 1;
}

static struct header build_order(const void *context, size_t shard, size_t piece, void *payload)
{
    (void)shard, (void)piece, (void)payload;
    return header_for(context, 0, 0);
}

static bool take_totals(const void *context, size_t shard, size_t piece, const void *payload,
                        size_t length)
{
    (void)shard, (void)piece;
    struct statistics *totals = ((const struct task *)context)->totals;
    const struct statistics *part = payload;
    if (length != (totals ? sizeof *part : 0))
        return false;
    if (totals)
        *totals =
            (struct statistics){totals->rows + part->rows, totals->embedx_rows + part->embedx_rows,
                                totals->bytes + part->bytes, totals->evicted + part->evicted};
    return true;
}

bool ps_tidy(struct ps_client *client, const struct table_config *table, enum operation operation,
             struct error *error)
{
    struct task task = {client, table, operation};
    return exchange_run(&client->exchange,
                        &(struct call){one_piece, build_order, take_totals, &task}, error);
}

bool ps_statistics(struct ps_client *client, const struct table_config *table,
                   struct statistics *totals, struct error *error)
{
    struct task task = {client, table, OPERATION_STATISTICS, .totals = totals};
    *totals = (struct statistics){0};
    return exchange_run(&client->exchange,
                        &(struct call){one_piece, build_order, take_totals, &task}, error);
}
