#include "ps/server/store.h"

#include <stdlib.h>
#include <string.h>

struct call {
    struct store *store;
    const struct header *request;
    const struct table_config *table;
    const void *payload;
    void *answer;
    uint32_t length;
    struct error *error;
};

void store_init(struct store *store, const struct ps_config *config, size_t shard, size_t shards,
                struct shard_limit limit)
{
    *store = (struct store){.config = config, .shard = shard, .shards = shards};
    store->sparse = xcalloc((size_t)config->table_count, sizeof *store->sparse);
    store->dense = xcalloc((size_t)config->table_count, sizeof *store->dense);
    for (int i = 0; i < config->table_count; i++)
        if (config->tables[i].kind != TABLE_DENSE)
            shard_init(&store->sparse[i], &config->tables[i], limit);
}

void store_free(struct store *store)
{
    for (int i = 0; i < store->config->table_count; i++) {
        shard_clear(&store->sparse[i]);
        pages_free(&store->dense[i].memory);
    }
    free(store->sparse);
    free(store->dense);
}

bool operation_changes_rows(uint32_t operation)
{
    return operation == OPERATION_PUSH || operation == OPERATION_DENSE_PUSH ||
           operation == OPERATION_DENSE_SET || operation == OPERATION_SHRINK ||
           operation == OPERATION_CLEAR;
}

static struct shard *shard_of(const struct call *call)
{
    return &call->store->sparse[call->table - call->store->config->tables];
}

static struct dense_part *part_of(const struct call *call)
{
    return &call->store->dense[call->table - call->store->config->tables];
}

static bool refuse_shape(const struct call *call)
{
    return refuse(
        call->error,
        "table %d is not as this request takes it to be; give servers and workers the same tables",
        call->table->id);
}

static bool check_gradients(const struct call *call, const float *values, size_t count)
{
    return all_finite(values, count) ||
           refuse(call->error, "a push to table %d holds a NaN or an infinity", call->table->id);
}

static bool serve_rows(struct call *call)
{
    const struct header *request = call->request;
    const uint64_t *keys = call->payload;
    bool pushes = request->operation == OPERATION_PUSH;
    size_t count = request->count;
    size_t floats = count * (pushes ? table_push_width : table_pull_width)(call->table);
    size_t bytes = floats * sizeof(float);
    if (call->table->kind == TABLE_DENSE || request->size != call->table->dim ||
        bytes > LARGEST_PAYLOAD || request->length != count * sizeof *keys + (pushes ? bytes : 0))
        return refuse_shape(call);
    const float *gradients = (const float *)(keys + count);
    bool creates =
        pushes || (request->operation == OPERATION_PULL && call->table->kind == TABLE_SPARSE);
    if ((pushes && !check_gradients(call, gradients, floats)) ||
        (creates && !shard_make_room(shard_of(call), keys, count, call->error)))
        return false;
    if (pushes)
        shard_push(shard_of(call), keys, count, gradients);
    else if (creates)
        shard_pull(shard_of(call), keys, count, call->answer);
    else
        shard_peek(shard_of(call), keys, count, call->answer);
    call->length = pushes ? 0 : (uint32_t)bytes;
    return true;
}

/* A table whose description gives no size takes that of its first initial values. */
static bool find_dense_size(struct call *call, size_t *size)
{
    *size = part_of(call)->size ? part_of(call)->size : call->table->dim;
    if (*size == 0 && call->request->operation != OPERATION_DENSE_SET)
        return refuse(call->error, "dense table %d has no size yet; set its initial values first",
                      call->table->id);
    *size = *size ? *size : call->request->size;
    if (*size != call->request->size || *size == 0 || *size > LARGEST_DENSE_SIZE)
        return refuse(call->error, "dense table %d has %zu elements, not %u", call->table->id,
                      *size, call->request->size);
    return true;
}

static bool make_dense_part(struct call *call, size_t size, size_t count)
{
    struct dense_part *part = part_of(call);
    size_t floats = count * (1 + dense_rule_state(&call->table->dense_rule));
    if (part->size)
        return true;
    if (!pages_grow(&part->memory, (floats + 1) * sizeof(float)))
        return fail(call->error, STATUS_INTERNAL, "the server has no memory for dense table %d",
                    call->table->id);
    *part = (struct dense_part){size, count, part->memory, DENSE_START};
    return true;
}

static void update_piece(const struct call *call, float *weights)
{
    const struct dense_rule *rule = &call->table->dense_rule;
    struct dense_part *part = part_of(call);
    size_t offset = call->request->offset;
    float *state = (float *)part->memory.start + part->count + offset * dense_rule_state(rule);
    if (offset == 0)
        dense_rule_advance(rule, &part->progress);
    dense_rule_update(rule, &part->progress,
                      (struct dense_slice){call->request->count, weights, state}, call->payload);
}

static bool serve_elements(struct call *call)
{
    const struct header *request = call->request;
    const struct store *store = call->store;
    bool pulls = request->operation == OPERATION_DENSE_PULL;
    size_t size;
    if (call->table->kind != TABLE_DENSE)
        return refuse_shape(call);
    if (!find_dense_size(call, &size))
        return false;
    size_t count = dense_boundary(size, store->shard + 1, store->shards) -
                   dense_boundary(size, store->shard, store->shards);
    size_t left = request->offset <= count ? count - request->offset : SIZE_MAX;
    size_t bytes = request->count * sizeof(float);
    if (left == SIZE_MAX || request->offset % DENSE_PIECE != 0 ||
        request->count != (left < DENSE_PIECE ? left : DENSE_PIECE) ||
        request->length != (pulls ? 0 : bytes))
        return refuse_shape(call);
    if (!check_gradients(call, call->payload, request->length / sizeof(float)) ||
        !make_dense_part(call, size, count))
        return false;
    float *weights = (float *)part_of(call)->memory.start + request->offset;
    if (request->operation == OPERATION_DENSE_PUSH)
        update_piece(call, weights);
    else
        memcpy(pulls ? call->answer : weights, pulls ? weights : call->payload, bytes);
    call->length = pulls ? (uint32_t)bytes : 0;
    return true;
}

static bool serve_whole_table(struct call *call)
{
    struct shard *shard = shard_of(call);
    bool is_sparse = call->table->kind != TABLE_DENSE;
    if (call->request->operation == OPERATION_STATISTICS) {
        struct statistics statistics = {shard->rows.count, shard->ctr.count,
                                        shard_bytes(shard) + part_of(call)->memory.size,
                                        shard->evicted};
        memcpy(call->answer, &statistics, sizeof statistics);
        call->length = sizeof statistics;
    } else if (is_sparse && call->request->operation == OPERATION_SHRINK) {
        shard_shrink(shard, &(uint32_t){0}, SIZE_MAX);
    } else if (is_sparse) {
        shard_clear(shard);
    }
    return true;
}

bool store_serve(struct store *store, const struct header *request, const void *payload,
                 void *answer, uint32_t *length, struct error *error)
{
    struct call call = {store,   request, config_find_table(store->config, (int)request->table),
                        payload, answer,  0,
                        error};
    uint32_t operation = request->operation;
    if (!call.table)
        return refuse(error, "the server has no table %u", request->table);
    if (operation < OPERATION_PULL || operation > OPERATION_STATISTICS)
        return refuse(error, "the server knows no operation %u", operation);
    bool served = operation <= OPERATION_PUSH        ? serve_rows(&call)
                  : operation <= OPERATION_DENSE_SET ? serve_elements(&call)
                                                     : serve_whole_table(&call);
    *length = call.length;
    return served;
}
