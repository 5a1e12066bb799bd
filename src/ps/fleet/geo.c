#include "ps/fleet/geo.h"

#include "ps/table/accumulator.h"

#include <stdlib.h>
#include <string.h>

/* In the `use_count` of a row of `old`. */
enum {
    USED = 1,
    PUSHED = 2,
};

void geo_init(struct geo_table *geo, const struct table_config *table, struct client_pool *pool,
              int workers)
{
    *geo = (struct geo_table){.table = table, .pool = pool, .workers = (float)workers, .round = 1};
    if (table->kind == TABLE_DENSE)
        return;
    sparse_table_init(&geo->local, table, (struct table_limit){0});
    hash_table_init(&geo->old, table->dim);
}

void geo_drop_copy(struct geo_table *geo)
{
    sparse_table_clear(&geo->local);
    hash_table_free(&geo->old);
    buffer_free(&geo->used);
    dense_table_free(&geo->dense);
    free(geo->old_elements);
    geo->old_elements = NULL;
    geo->is_dense_pushed = false;
}

static void merge_remote(float *local, float *old, const float *remote, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        local[i] += remote[i] - old[i];
        old[i] = remote[i];
    }
}

static const uint64_t *keys_in(const struct buffer *buffer, size_t *count)
{
    *count = buffer->length / sizeof(uint64_t);
    return (const uint64_t *)buffer->data;
}

static void refresh_row(struct geo_table *geo, uint64_t key, const float *remote)
{
    size_t dim = geo->table->dim;
    uint32_t number = hash_table_find(&geo->old, key);
    if (number == NO_ROW) {
        number = hash_table_add(&geo->old, key);
        float *local =
            hash_table_row(&geo->local.rows, hash_table_add(&geo->local.rows, key))->values;
        memcpy(local, remote, dim * sizeof *remote);
        memcpy(hash_table_row(&geo->old, number)->values, remote, dim * sizeof *remote);
        sparse_rule_initial_state(&geo->table->rule, local, dim);
    }
    struct sparse_row *old = hash_table_row(&geo->old, number);
    merge_remote(hash_table_row(&geo->local.rows, number)->values, old->values, remote, dim);
    old->written = geo->round & MAX_EPOCH;
}

static bool fetch_rows(struct geo_table *geo, const struct buffer *wanted, struct error *error)
{
    size_t count;
    const uint64_t *keys = keys_in(wanted, &count);
    if (count == 0)
        return true;
    if (!hash_table_reserve(&geo->old, count) || !hash_table_reserve(&geo->local.rows, count))
        return fail(error, ERROR_FAILED, "this worker has no memory for its copy of table %d",
                    geo->table->id);
    float *remote = xcalloc(count * geo->table->dim, sizeof *remote);
    bool ok = client_pool_perform(geo->pool,
                                  (struct table_request){.table = geo->table,
                                                         .operation = OPERATION_PULL,
                                                         .keys = keys,
                                                         .count = count,
                                                         .received = remote},
                                  error);
    for (size_t i = 0; ok && i < count; i++)
        refresh_row(geo, keys[i], remote + i * geo->table->dim);
    free(remote);
    return ok;
}

static bool is_fresh(const struct geo_table *geo, uint32_t number)
{
    return number != NO_ROW &&
           hash_table_row(&geo->old, number)->written == (geo->round & MAX_EPOCH);
}

static bool use_rows(struct geo_table *geo, const struct table_request *request,
                     struct error *error)
{
    struct buffer stale = {0};
    for (size_t i = 0; i < request->count; i++)
        if (!is_fresh(geo, hash_table_find(&geo->old, request->keys[i])))
            buffer_append(&stale, &request->keys[i], sizeof *request->keys);
    bool ok = fetch_rows(geo, &stale, error);
    buffer_free(&stale);
    for (size_t i = 0; ok && i < request->count; i++) {
        struct sparse_row *old =
            hash_table_row(&geo->old, hash_table_find(&geo->old, request->keys[i]));
        if (!old->use_count)
            buffer_append(&geo->used, &request->keys[i], sizeof *request->keys);
        old->use_count |= request->sent ? USED | PUSHED : USED;
    }
    return ok;
}

static bool push_rows(struct geo_table *geo, const struct table_request *request,
                      struct error *error)
{
    struct key_batch batch = {0};
    struct accumulator merged = {0};
    size_t count = request->count;
    accumulator_add_rows(&merged, request->keys, count, request->sent, geo->table->dim);
    bool ok = accumulator_merge(&merged, &batch, geo->table, error);
    const float *sums = accumulator_values(&merged, &count);
    const uint64_t *keys = accumulator_keys(&merged, &count);
    if (ok)
        sparse_table_push(&geo->local, keys, count, sums);
    accumulator_free(&merged);
    key_batch_free(&batch);
    return ok;
}

/* What a pull would give, with nothing changed. */
static bool peek_rows(const struct geo_table *geo, const struct table_request *request,
                      struct error *error)
{
    size_t dim = geo->table->dim;
    if (!client_pool_perform(geo->pool, *request, error))
        return false;
    for (size_t i = 0; i < request->count; i++) {
        uint32_t number = hash_table_find(&geo->old, request->keys[i]);
        float *row = request->received + i * dim;
        for (size_t j = 0; number != NO_ROW && j < dim; j++)
            row[j] =
                hash_table_row(&geo->local.rows, number)->values[j] +
                (is_fresh(geo, number) ? 0 : row[j] - hash_table_row(&geo->old, number)->values[j]);
    }
    return true;
}

static bool fetch_elements(struct geo_table *geo, size_t size, struct error *error)
{
    float *remote = xcalloc(size, sizeof *remote);
    struct table_request pull = {
        .table = geo->table, .operation = OPERATION_DENSE_PULL, .count = size, .received = remote};
    bool ok = client_pool_perform(geo->pool, pull, error);
    if (ok && !geo->dense.size)
        ok = dense_table_init(&geo->dense, geo->table, size, (struct partition){0, 1}, error);
    if (ok) {
        geo->old_elements = geo->old_elements ? geo->old_elements : xcalloc(size, sizeof *remote);
        merge_remote(dense_weights(&geo->dense), geo->old_elements, remote, size);
        geo->dense_round = geo->round;
    }
    free(remote);
    return ok;
}

bool geo_perform(struct geo_table *geo, const struct table_request *request, struct error *error)
{
    if (request->operation == OPERATION_PEEK)
        return peek_rows(geo, request, error);
    if (geo->table->kind != TABLE_DENSE) {
        if (!use_rows(geo, request, error))
            return false;
        if (request->sent)
            return push_rows(geo, request, error);
        sparse_table_peek(&geo->local, request->keys, request->count, request->received);
        return true;
    }
    /* The servers refuse a wrong size. */
    if ((geo->dense.size != request->count || geo->dense_round != geo->round) &&
        !fetch_elements(geo, request->count, error))
        return false;
    geo->is_dense_pushed |= request->sent != NULL;
    if (request->sent)
        dense_update(&geo->dense, request->sent);
    else
        memcpy(request->received, dense_weights(&geo->dense), request->count * sizeof(float));
    return true;
}

static void append_deltas(const struct geo_table *geo, const float *local, const float *old,
                          size_t count, struct buffer *deltas)
{
    float *delta = (float *)buffer_extend(deltas, count * sizeof *delta);
    for (size_t i = 0; i < count; i++)
        delta[i] = (local[i] - old[i]) / geo->workers;
}

static void mark_sent(struct geo_table *geo, const struct table_request *request)
{
    size_t dim = geo->table->dim;
    for (size_t i = 0; request->sent && i < request->count; i++) {
        if (!request->keys) {
            geo->old_elements[i] += request->sent[i];
            continue;
        }
        float *old =
            hash_table_row(&geo->old, hash_table_find(&geo->old, request->keys[i]))->values;
        for (size_t j = 0; j < dim; j++)
            old[j] += request->sent[i * dim + j];
    }
    size_t count;
    const uint64_t *used = keys_in(&geo->used, &count);
    for (size_t i = 0; i < count; i++)
        hash_table_row(&geo->old, hash_table_find(&geo->old, used[i]))->use_count = 0;
    geo->is_dense_pushed = false;
}

/* Returns whether they have left this worker. Deltas that a full table refuses stay for the next
 * sync. */
static bool send_deltas(struct geo_table *geo, struct error *error)
{
    struct buffer keys = {0};
    struct buffer deltas = {0};
    size_t count;
    const uint64_t *used = keys_in(&geo->used, &count);
    for (size_t i = 0; i < count; i++) {
        uint32_t number = hash_table_find(&geo->old, used[i]);
        const struct sparse_row *old = hash_table_row(&geo->old, number);
        if (old->use_count & PUSHED) {
            buffer_append(&keys, &used[i], sizeof *used);
            append_deltas(geo, hash_table_row(&geo->local.rows, number)->values, old->values,
                          geo->table->dim, &deltas);
        }
    }
    struct table_request request = {
        .table = geo->table, .operation = OPERATION_ADD, .keys = keys_in(&keys, &count)};
    request.count = count;
    if (geo->is_dense_pushed) {
        request = (struct table_request){
            .table = geo->table, .operation = OPERATION_DENSE_ADD, .count = geo->dense.size};
        append_deltas(geo, dense_weights(&geo->dense), geo->old_elements, geo->dense.size, &deltas);
    }
    request.sent = (const float *)deltas.data;
    error->kind = 0;
    if (request.sent)
        client_pool_perform(geo->pool, request, error);
    bool has_left = error->kind != ERROR_TABLE_FULL;
    if (has_left)
        mark_sent(geo, &request);
    buffer_free(&keys);
    buffer_free(&deltas);
    return has_left;
}

bool geo_sync(struct geo_table *geo, bool fetches, struct error *error)
{
    geo->round++;
    if (!send_deltas(geo, error))
        return false;
    bool ok = !error->kind;
    if (ok && fetches)
        ok = fetch_rows(geo, &geo->used, error);
    geo->used.length = 0;
    return ok;
}
