#include "ps/fleet/geo.h"

#include "ps/table/tally.h"

#include <stdlib.h>
#include <string.h>

/* In the `heat` of a row of `old`. */
enum {
    USED = 1,
    PUSHED = 2,
};

void geo_init(struct geo_table *geo, const struct table_config *table, struct pool *pool,
              int workers)
{
    *geo = (struct geo_table){table, pool, (float)workers, 1};
    if (table->kind == TABLE_DENSE)
        return;
    shard_init(&geo->local, table, (struct shard_limit){0});
    rows_init(&geo->old, table->dim);
}

void geo_forget(struct geo_table *geo)
{
    shard_clear(&geo->local);
    rows_free(&geo->old);
    buffer_free(&geo->used);
    dense_free(&geo->dense);
    free(geo->old_elements);
    geo->old_elements = NULL;
    geo->is_dense_pushed = false;
}

static void take_news(float *local, float *old, const float *theirs, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        local[i] += theirs[i] - old[i];
        old[i] = theirs[i];
    }
}

static const uint64_t *keys_in(const struct buffer *buffer, size_t *count)
{
    *count = buffer->length / sizeof(uint64_t);
    return (const uint64_t *)buffer->data;
}

static void take_row(struct geo_table *geo, uint64_t key, const float *theirs)
{
    size_t dim = geo->table->dim;
    uint32_t number = rows_find(&geo->old, key);
    if (number == NO_ROW) {
        number = rows_add(&geo->old, key);
        float *local = rows_at(&geo->local.rows, rows_add(&geo->local.rows, key))->values;
        memcpy(local, theirs, dim * sizeof *theirs);
        memcpy(rows_at(&geo->old, number)->values, theirs, dim * sizeof *theirs);
        sparse_rule_initial_state(&geo->table->rule, local, dim);
    }
    struct row *old = rows_at(&geo->old, number);
    take_news(rows_at(&geo->local.rows, number)->values, old->values, theirs, dim);
    old->written = geo->round & LAST_EPOCH;
}

static bool fetch_rows(struct geo_table *geo, const struct buffer *wanted, struct error *error)
{
    size_t count;
    const uint64_t *keys = keys_in(wanted, &count);
    if (count == 0)
        return true;
    if (!rows_reserve(&geo->old, count) || !rows_reserve(&geo->local.rows, count))
        return fail(error, ERROR_FAILED, "this worker has no memory for its copy of table %d",
                    geo->table->id);
    float *theirs = xcalloc(count * geo->table->dim, sizeof *theirs);
    bool is_fetched = pool_perform(
        geo->pool, (struct request){geo->table, OPERATION_PULL, keys, count, NULL, theirs}, error);
    for (size_t i = 0; is_fetched && i < count; i++)
        take_row(geo, keys[i], theirs + i * geo->table->dim);
    free(theirs);
    return is_fetched;
}

static bool is_fresh(const struct geo_table *geo, uint32_t number)
{
    return number != NO_ROW && rows_at(&geo->old, number)->written == (geo->round & LAST_EPOCH);
}

static bool use_rows(struct geo_table *geo, const struct request *request, struct error *error)
{
    struct buffer stale = {0};
    for (size_t i = 0; i < request->count; i++)
        if (!is_fresh(geo, rows_find(&geo->old, request->keys[i])))
            buffer_append(&stale, &request->keys[i], sizeof *request->keys);
    bool is_fetched = fetch_rows(geo, &stale, error);
    buffer_free(&stale);
    for (size_t i = 0; is_fetched && i < request->count; i++) {
        struct row *old = rows_at(&geo->old, rows_find(&geo->old, request->keys[i]));
        if (!old->heat)
            buffer_append(&geo->used, &request->keys[i], sizeof *request->keys);
        old->heat |= request->sent ? USED | PUSHED : USED;
    }
    return is_fetched;
}

static bool push_rows(struct geo_table *geo, const struct request *request, struct error *error)
{
    struct batch batch = {0};
    struct tally merged = {0};
    size_t count = request->count;
    tally_add_rows(&merged, request->keys, count, request->sent, geo->table->dim);
    bool ok = tally_merge(&merged, &batch, geo->table, error);
    const float *sums = tally_values(&merged, &count);
    const uint64_t *keys = tally_keys(&merged, &count);
    if (ok)
        shard_push(&geo->local, keys, count, sums);
    tally_free(&merged);
    batch_free(&batch);
    return ok;
}

/* What a pull would give, with nothing changed. */
static bool peek_rows(const struct geo_table *geo, const struct request *request,
                      struct error *error)
{
    size_t dim = geo->table->dim;
    if (!pool_perform(geo->pool, *request, error))
        return false;
    for (size_t i = 0; i < request->count; i++) {
        uint32_t number = rows_find(&geo->old, request->keys[i]);
        float *row = request->received + i * dim;
        for (size_t j = 0; number != NO_ROW && j < dim; j++)
            row[j] = rows_at(&geo->local.rows, number)->values[j] +
                     (is_fresh(geo, number) ? 0 : row[j] - rows_at(&geo->old, number)->values[j]);
    }
    return true;
}

static bool fetch_elements(struct geo_table *geo, size_t size, struct error *error)
{
    float *theirs = xcalloc(size, sizeof *theirs);
    bool is_fetched =
        pool_perform(geo->pool,
                     (struct request){geo->table, OPERATION_DENSE_PULL, NULL, size, NULL, theirs},
                     error) &&
        (geo->dense.size || dense_make(&geo->dense, geo->table, size, (struct share){0, 1}, error));
    if (is_fetched) {
        geo->old_elements = geo->old_elements ? geo->old_elements : xcalloc(size, sizeof *theirs);
        take_news(dense_weights(&geo->dense), geo->old_elements, theirs, size);
        geo->dense_round = geo->round;
    }
    free(theirs);
    return is_fetched;
}

bool geo_perform(struct geo_table *geo, const struct request *request, struct error *error)
{
    if (request->operation == OPERATION_PEEK)
        return peek_rows(geo, request, error);
    if (geo->table->kind != TABLE_DENSE) {
        if (!use_rows(geo, request, error))
            return false;
        if (request->sent)
            return push_rows(geo, request, error);
        shard_peek(&geo->local, request->keys, request->count, request->received);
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

static void add_changes(const struct geo_table *geo, const float *local, const float *old,
                        size_t count, struct buffer *changes)
{
    float *change = (float *)buffer_extend(changes, count * sizeof *change);
    for (size_t i = 0; i < count; i++)
        change[i] = (local[i] - old[i]) / geo->workers;
}

static void note_sent(struct geo_table *geo, const struct request *request)
{
    size_t dim = geo->table->dim;
    for (size_t i = 0; request->sent && i < request->count; i++) {
        if (!request->keys) {
            geo->old_elements[i] += request->sent[i];
            continue;
        }
        float *old = rows_at(&geo->old, rows_find(&geo->old, request->keys[i]))->values;
        for (size_t j = 0; j < dim; j++)
            old[j] += request->sent[i * dim + j];
    }
    size_t count;
    const uint64_t *used = keys_in(&geo->used, &count);
    for (size_t i = 0; i < count; i++)
        rows_at(&geo->old, rows_find(&geo->old, used[i]))->heat = 0;
    geo->is_dense_pushed = false;
}

/* Returns whether they have left this worker. Changes that are refused stay for the next trade. */
static bool send_changes(struct geo_table *geo, struct error *error)
{
    struct buffer keys = {0};
    struct buffer changes = {0};
    size_t count;
    const uint64_t *used = keys_in(&geo->used, &count);
    for (size_t i = 0; i < count; i++) {
        uint32_t number = rows_find(&geo->old, used[i]);
        const struct row *old = rows_at(&geo->old, number);
        if (old->heat & PUSHED) {
            buffer_append(&keys, &used[i], sizeof *used);
            add_changes(geo, rows_at(&geo->local.rows, number)->values, old->values,
                        geo->table->dim, &changes);
        }
    }
    struct request request = {geo->table, OPERATION_ADD, keys_in(&keys, &count)};
    request.count = count;
    if (geo->is_dense_pushed) {
        request = (struct request){geo->table, OPERATION_DENSE_ADD, NULL, geo->dense.size};
        add_changes(geo, dense_weights(&geo->dense), geo->old_elements, geo->dense.size, &changes);
    }
    request.sent = (const float *)changes.data;
    error->kind = 0;
    bool has_left =
        !request.sent || pool_perform(geo->pool, request, error) || error->kind != ERROR_TABLE_FULL;
    if (has_left)
        note_sent(geo, &request);
    buffer_free(&keys);
    buffer_free(&changes);
    return has_left;
}

bool geo_trade(struct geo_table *geo, bool fetches, struct error *error)
{
    geo->round++;
    if (!send_changes(geo, error))
        return false;
    bool is_traded = !error->kind && (!fetches || fetch_rows(geo, &geo->used, error));
    geo->used.length = 0;
    return is_traded;
}
