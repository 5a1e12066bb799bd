#include "ps/server/requests.h"

#include "ps/config/table_fields.h"
#include "ps/server/held.h"

#include <string.h>

struct call {
    struct store *store;
    struct reservation *reservation;
    const struct header *request;
    const struct table_config *table;
    const void *payload;
    void *answer;
    uint32_t length;
    struct error *error;
};

bool operation_changes_rows(uint32_t operation)
{
    return operation >= OPERATION_PUSH && operation <= OPERATION_DENSE_INITIALISE &&
           operation != OPERATION_DENSE_PULL;
}

static struct shard *shard_of(const struct call *call)
{
    return &call->store->sparse[store_place(call->store, call->table)];
}

static struct dense_part *part_of(const struct call *call)
{
    return &call->store->dense[store_place(call->store, call->table)];
}

static bool refuse_shape(const struct call *call)
{
    struct arena arena = {0};
    error_set(call->error, ERROR_INVALID,
              "its table %d is %s, and does not suit a request of width %u; give servers and "
              "workers the same tables",
              call->table->id, table_summary(&arena, call->table), call->request->size);
    arena_free(&arena);
    return false;
}

static bool check_gradients(const struct call *call, const float *values, size_t count)
{
    return all_finite(values, count) ||
           fail_invalid(call->error, "a push to table %d holds a NaN or an infinity",
                        call->table->id);
}

void store_release(struct store *store, struct reservation *reservation)
{
    store->sparse[reservation->place].reserved -= reservation->rows;
    reservation->rows = 0;
}

static bool serve_reservation(struct call *call)
{
    const struct header *request = call->request;
    size_t place = store_place(call->store, call->table);
    if (call->table->kind == TABLE_DENSE || request->size != table_pull_width(call->table) ||
        request->length != request->count * sizeof(uint64_t))
        return refuse_shape(call);
    if (request->holder && !held_join_job(call->store, request, call->error))
        return false;
    if (call->reservation->place != place)
        store_release(call->store, call->reservation);
    call->reservation->place = place;
    return shard_reserve(shard_of(call), call->payload, request->count, &call->reservation->rows,
                         call->error);
}

static bool change_rows(const struct call *call, const uint64_t *keys, const float *values)
{
    const struct header *request = call->request;
    if (!shard_make_room(shard_of(call), keys, request->count, call->error))
        return false;
    call->store->pushed_keys += request->count;
    if (request->operation == OPERATION_PUSH && request->holder)
        return held_add(call->store, request, call->payload, call->error);
    (request->operation == OPERATION_PUSH ? shard_push : shard_add)(shard_of(call), keys,
                                                                    request->count, values);
    call->store->has_changed = true;
    return true;
}

/* A push may use the room that its client has reserved. One that is held keeps it for its step. */
static bool change_reserved_rows(const struct call *call, const uint64_t *keys, const float *values)
{
    struct shard *shard = shard_of(call);
    size_t place = store_place(call->store, call->table);
    size_t rows = call->reservation->place == place ? call->reservation->rows : 0;
    size_t count_before = shard->rows.count;
    store_release(call->store, call->reservation);
    if (!change_rows(call, keys, values))
        return false;
    size_t made = shard->rows.count - count_before;
    rows -= made < rows ? made : rows;
    if (!call->request->ends_call)
        *call->reservation = (struct reservation){.place = place, .rows = rows};
    else if (call->request->operation == OPERATION_PUSH && call->request->holder)
        call->store->held.reserved[place] += rows;
    else
        rows = 0;
    shard->reserved += rows;
    return true;
}

static bool serve_rows(struct call *call)
{
    const struct header *request = call->request;
    const uint64_t *keys = call->payload;
    enum table_kind kind = call->table->kind;
    bool sends = request->operation >= OPERATION_PUSH;
    size_t count = request->count;
    size_t floats = count * (sends ? table_push_width : table_pull_width)(call->table);
    size_t bytes = floats * sizeof(float);
    if (kind == TABLE_DENSE || (kind == TABLE_CTR && request->operation == OPERATION_ADD) ||
        request->size != table_pull_width(call->table) || bytes > MAX_PAYLOAD ||
        request->length != count * sizeof *keys + (sends ? bytes : 0))
        return refuse_shape(call);
    if (sends) {
        const float *values = (const float *)(keys + count);
        return check_gradients(call, values, floats) && change_reserved_rows(call, keys, values);
    }
    bool creates = request->operation == OPERATION_PULL && kind == TABLE_SPARSE;
    if (creates && !shard_make_room(shard_of(call), keys, count, call->error))
        return false;
    call->length = (uint32_t)bytes;
    call->store->pulled_keys += count;
    if (creates)
        shard_pull(shard_of(call), keys, count, call->answer);
    else
        shard_peek(shard_of(call), keys, count, call->answer);
    return true;
}

static size_t dense_size(const struct call *call)
{
    return part_of(call)->size ? part_of(call)->size : call->table->dim;
}

/* A table whose description gives no size takes that of its first initial values. */
static bool check_dense_size(const struct call *call)
{
    size_t size = dense_size(call);
    if (size == 0 && call->request->operation < OPERATION_DENSE_SET)
        return fail_invalid(call->error,
                            "dense table %d has no size yet; set its initial values first",
                            call->table->id);
    if (size == 0 && (call->request->size == 0 || call->request->size > MAX_DENSE_SIZE))
        return fail_invalid(call->error, "a dense table has from 1 to %d elements", MAX_DENSE_SIZE);
    return size == 0 || size == call->request->size ||
           fail_invalid(call->error, "dense table %d has %zu elements, not %u", call->table->id,
                        size, call->request->size);
}

static void change_elements(const struct call *call)
{
    const struct header *request = call->request;
    struct dense_part *part = part_of(call);
    float *weights = dense_weights(part) + request->offset;
    const float *values = call->payload;
    bool initialises = request->operation == OPERATION_DENSE_INITIALISE;
    if (initialises && part->is_trained)
        return;
    store_note_dense_values(call->store, part, !initialises);
    if (request->operation == OPERATION_DENSE_PUSH)
        dense_update_piece(part, request->offset, values);
    else if (request->operation == OPERATION_DENSE_ADD)
        for (size_t i = 0; i < request->count; i++)
            weights[i] += values[i];
    else
        memcpy(weights, values, request->length);
}

static bool serve_elements(struct call *call)
{
    const struct header *request = call->request;
    struct share share = call->store->setup.share;
    bool pulls = request->operation == OPERATION_DENSE_PULL;
    if (call->table->kind != TABLE_DENSE)
        return refuse_shape(call);
    if (!check_dense_size(call))
        return false;
    size_t count = share_span(share, request->size).count;
    size_t bytes = request->count * sizeof(float);
    if (request->offset > count || request->offset % DENSE_PIECE != 0 ||
        request->count != dense_piece_length(count, request->offset) ||
        request->length != (pulls ? 0 : bytes))
        return refuse_shape(call);
    if (!check_gradients(call, call->payload, request->length / sizeof(float)) ||
        !(part_of(call)->size ||
          dense_make(part_of(call), call->table, request->size, share, call->error)))
        return false;
    call->length = pulls ? (uint32_t)bytes : 0;
    if (request->operation == OPERATION_DENSE_PUSH && request->holder)
        return held_add(call->store, request, call->payload, call->error);
    if (pulls)
        memcpy(call->answer, dense_weights(part_of(call)) + request->offset, bytes);
    else
        change_elements(call);
    return true;
}

static bool serve_statistics(struct call *call)
{
    const struct shard *shard = shard_of(call);
    struct statistics statistics = {shard->rows.count, shard->ctr.count,
                                    shard_bytes(shard) + part_of(call)->memory.size, shard->evicted,
                                    call->table->kind == TABLE_DENSE ? dense_size(call) : 0};
    memcpy(call->answer, &statistics, sizeof statistics);
    call->length = sizeof statistics;
    return true;
}

bool store_serve(struct store *store, struct reservation *reservation, const struct header *request,
                 const void *payload, void *answer, uint32_t *length, struct error *error)
{
    const struct table_config *table = config_find_table(store->setup.config, (int)request->table);
    struct call call = {store, reservation, request, table, payload, answer, 0, error};
    uint32_t operation = request->operation;
    *length = 0;
    if (operation == OPERATION_APPLY)
        return held_apply(store, request, payload, error);
    if (operation == OPERATION_RELEASE) {
        store_release(store, reservation);
        return true;
    }
    if (!table)
        return fail_invalid(error, "it has no table %u; give servers and workers the same tables",
                            request->table);
    if (operation == OPERATION_RESERVE)
        return serve_reservation(&call);
    if (operation < OPERATION_PULL || operation > OPERATION_STATISTICS)
        return fail_invalid(error, "it knows no operation %u", operation);
    bool served = operation <= OPERATION_ADD                ? serve_rows(&call)
                  : operation <= OPERATION_DENSE_INITIALISE ? serve_elements(&call)
                                                            : serve_statistics(&call);
    *length = call.length;
    return served;
}
