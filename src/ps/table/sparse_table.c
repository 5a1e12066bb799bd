#include "ps/table/sparse_table.h"

#include "ps/table/floats.h"

#include <sodium.h>
#include <string.h>

enum {
    /* For each row, while one index is being built beside another. */
    MAX_INDEX_BYTES = 14,
    MAX_USE_COUNT = 255,
    AMPLE_ROOM = 16, /* times what is asked for */
};

static bool is_ctr(const struct sparse_table *sparse)
{
    return sparse->config->kind == TABLE_CTR;
}

static bool is_padding(const struct sparse_table *sparse, uint64_t key)
{
    return key == 0 && is_ctr(sparse);
}

size_t table_pull_width(const struct table_config *config)
{
    return config->kind == TABLE_CTR ? ctr_pull_width(config) : config->dim;
}

size_t table_push_width(const struct table_config *config)
{
    return config->kind == TABLE_CTR ? ctr_push_width(config) : config->dim;
}

void sparse_table_init(struct sparse_table *sparse, const struct table_config *config,
                       struct table_limit limit)
{
    *sparse = (struct sparse_table){.config = config, .evicts = limit.evicts, .max_rows = MAX_ROWS};
    randombytes_buf(&sparse->incarnation, sizeof sparse->incarnation);
    sparse->update = sparse_rule_update(&config->rule, simd_best_level());
    hash_table_init(&sparse->rows, is_ctr(sparse) ? ctr_row_floats(config)
                                                  : sparse_rule_width(&config->rule, config->dim));
    if (is_ctr(sparse))
        ctr_pool_init(&sparse->ctr, config);
    /* Every key may get an embedx, and by then it would be too late to refuse it. */
    size_t fitting =
        limit.bytes / (sparse->rows.row_size + MAX_INDEX_BYTES + sparse->ctr.embedx_size);
    if (limit.bytes && fitting < MAX_ROWS)
        sparse->max_rows = fitting;
}

void sparse_table_clear(struct sparse_table *sparse)
{
    hash_table_free(&sparse->rows);
    ctr_pool_free(&sparse->ctr);
    sparse->incarnation++;
}

typedef void key_operation(struct sparse_table *sparse, uint64_t key, struct sparse_row *row,
                           float *values);

/* Calls `operation` for each key with its row, or with NULL if the batch look-up has not found one.
 */
INLINED void for_each_key(struct sparse_table *sparse, struct batch_lookup_request request,
                          float *values, size_t width, key_operation *operation)
{
    struct batch_lookup lookup;
    size_t row_size = sparse->rows.row_size;
    request.rows = &sparse->rows;
    for (size_t first = 0; batch_lookup_block(&lookup, &request, first); first += LOOKUP_BLOCK) {
        const uint64_t *keys = request.keys + first;
        for (size_t i = 0, count = lookup.count; i < count; i++, values += width)
            operation(sparse, keys[i], batch_lookup_row(&lookup, i, keys[i], row_size), values);
    }
}

static struct sparse_row *find_row(const struct sparse_table *sparse, uint64_t key)
{
    uint32_t number = hash_table_find(&sparse->rows, key);
    return number == NO_ROW ? NULL : hash_table_row(&sparse->rows, number);
}

static size_t count_unknown(const struct sparse_table *sparse, const uint64_t *keys, size_t count)
{
    struct batch_lookup lookup;
    struct batch_lookup_request request = {.rows = &sparse->rows, .keys = keys, .count = count};
    size_t unknown = 0;
    for (size_t i = 0; i < count; i++) {
        if (i % LOOKUP_BLOCK == 0)
            batch_lookup_block(&lookup, &request, i);
        unknown += !batch_lookup_row(&lookup, i % LOOKUP_BLOCK, keys[i], sparse->rows.row_size) &&
                   !find_row(sparse, keys[i]) && !is_padding(sparse, keys[i]);
    }
    return unknown;
}

static bool can_be_full(const struct sparse_table *sparse)
{
    return !sparse->evicts || sparse->max_rows == 0;
}

static size_t unreserved_room(const struct sparse_table *sparse)
{
    size_t room = sparse->max_rows - sparse->rows.count;
    return room > sparse->reserved ? room - sparse->reserved : 0;
}

static bool has_room(const struct sparse_table *sparse, size_t unknown, struct error *error)
{
    if (unknown > unreserved_room(sparse))
        return fail(
            error, ERROR_TABLE_FULL,
            "table %d is full: the memory_limit gives a thread %zu rows of it, and one that has %u "
            "was asked for %zu more; raise the memory limit, add servers, or let it evict",
            sparse->config->id, sparse->max_rows, sparse->rows.count, sparse->reserved + unknown);
    return true;
}

bool sparse_table_reserve(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                          size_t *reserved, struct error *error)
{
    if (!can_be_full(sparse))
        return true;
    /* With ample room, the keys need not be looked up. */
    bool is_ample = sparse->reserved + count <= unreserved_room(sparse) / AMPLE_ROOM;
    size_t unknown = is_ample ? count : count_unknown(sparse, keys, count);
    if (!has_room(sparse, unknown, error))
        return false;
    sparse->reserved += unknown;
    *reserved += unknown;
    return true;
}

bool sparse_table_make_room(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                            struct error *error)
{
    size_t room = sparse->max_rows - sparse->rows.count;
    if (can_be_full(sparse) && count > unreserved_room(sparse) &&
        !has_room(sparse, count_unknown(sparse, keys, count), error))
        return false;
    if (!hash_table_reserve(&sparse->rows, count < room ? count : room) ||
        (is_ctr(sparse) && !ctr_pool_reserve(&sparse->ctr, count)))
        return fail(error, ERROR_FAILED, "table %d cannot grow: the server is out of memory",
                    sparse->config->id);
    return true;
}

static void initial_weights(const struct table_config *config, uint64_t key, float *weights)
{
    sparse_rule_initial_weights(
        &config->rule, (struct row_origin){.seed = config->seed, .key = key}, weights, config->dim);
}

uint32_t sparse_table_add_row(struct sparse_table *sparse, uint64_t key)
{
    if (sparse->rows.count < sparse->max_rows)
        return hash_table_add(&sparse->rows, key);
    uint32_t number = hash_table_pick_victim(&sparse->rows);
    if (is_ctr(sparse))
        ctr_destroy(&sparse->ctr, hash_table_row(&sparse->rows, number));
    hash_table_rekey(&sparse->rows, number, key);
    sparse->evicted++;
    sparse->incarnation++;
    return number;
}

__attribute__((noinline)) static struct sparse_row *find_or_create(struct sparse_table *sparse,
                                                                   uint64_t key)
{
    struct sparse_row *row = find_row(sparse, key);
    if (row)
        return row;
    row = hash_table_row(&sparse->rows, sparse_table_add_row(sparse, key));
    sparse_table_mark_written(sparse, row);
    if (is_ctr(sparse)) {
        ctr_create(&sparse->ctr, row);
    } else {
        initial_weights(sparse->config, key, row->values);
        sparse_rule_initial_state(&sparse->config->rule, row->values, sparse->config->dim);
    }
    return row;
}

INLINED struct sparse_row *use_row(struct sparse_table *sparse, uint64_t key,
                                   struct sparse_row *row)
{
    row = row ? row : find_or_create(sparse, key);
    /* Without eviction, a pull must leave its cache lines clean. */
    if (sparse->evicts && row->use_count < MAX_USE_COUNT)
        row->use_count++;
    return row;
}

INLINED void peek_row(struct sparse_table *sparse, uint64_t key, struct sparse_row *row,
                      float *values)
{
    const struct table_config *config = sparse->config;
    row = row ? row : find_row(sparse, key);
    if (!row && is_ctr(sparse))
        memset(values, 0, ctr_pull_width(config) * sizeof *values);
    else if (!row)
        initial_weights(config, key, values);
    else if (is_ctr(sparse))
        ctr_pull(&sparse->ctr, row, values);
    else
        copy_floats(values, row->values, config->dim);
}

INLINED void pull_row(struct sparse_table *sparse, uint64_t key, struct sparse_row *row,
                      float *values)
{
    copy_floats(values, use_row(sparse, key, row)->values, sparse->config->dim);
}

INLINED void push_row(struct sparse_table *sparse, uint64_t key, struct sparse_row *row,
                      float *gradient)
{
    row = use_row(sparse, key, row);
    sparse_table_mark_written(sparse, row);
    sparse->update(&sparse->config->rule, row->values, gradient, sparse->config->dim, 1);
}

INLINED void push_ctr_row(struct sparse_table *sparse, uint64_t key, struct sparse_row *row,
                          float *pushed)
{
    if (is_padding(sparse, key))
        return;
    row = use_row(sparse, key, row);
    sparse_table_mark_written(sparse, row);
    ctr_push(&sparse->ctr, row, pushed);
}

INLINED void add_to_row(struct sparse_table *sparse, uint64_t key, struct sparse_row *row,
                        float *amounts) // NOLINT(readability-non-const-parameter)
{
    row = use_row(sparse, key, row);
    sparse_table_mark_written(sparse, row);
    for (size_t i = 0; i < sparse->config->dim; i++)
        row->values[i] = sparse_rule_bound(&sparse->config->rule, row->values[i] + amounts[i]);
}

void sparse_table_peek(const struct sparse_table *sparse, const uint64_t *keys, size_t count,
                       float *values)
{
    struct batch_lookup_request request = {.keys = keys, .count = count, .cache = sparse->cache};
    for_each_key((struct sparse_table *)sparse, request, values, table_pull_width(sparse->config),
                 peek_row);
}

void sparse_table_pull(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                       float *values)
{
    struct batch_lookup_request request = {.keys = keys, .count = count, .cache = sparse->cache};
    if (is_ctr(sparse))
        sparse_table_peek(sparse, keys, count, values);
    else
        for_each_key(sparse, request, values, sparse->config->dim, pull_row);
}

void sparse_table_push(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                       const float *gradients)
{
    struct batch_lookup_request request = {
        .keys = keys, .count = count, .cache = sparse->cache, .is_push = true};
    if (is_ctr(sparse))
        for_each_key(sparse, request, (float *)gradients, ctr_push_width(sparse->config),
                     push_ctr_row);
    else
        for_each_key(sparse, request, (float *)gradients, sparse->config->dim, push_row);
}

void sparse_table_add(struct sparse_table *sparse, const uint64_t *keys, size_t count,
                      const float *amounts)
{
    for_each_key(sparse, (struct batch_lookup_request){.keys = keys, .count = count},
                 (float *)amounts, sparse->config->dim, add_to_row);
}

uint32_t sparse_table_begin_epoch(struct sparse_table *sparse)
{
    if (sparse->epoch == MAX_EPOCH) {
        sparse->epoch = 0;
        sparse->incarnation++;
    }
    return sparse->epoch++;
}

bool sparse_table_shrink(struct sparse_table *sparse, uint32_t *next, size_t count)
{
    struct hash_table *rows = &sparse->rows;
    for (; is_ctr(sparse) && count > 0 && *next < rows->count; count--) {
        struct sparse_row *row = hash_table_row(rows, *next);
        sparse_table_mark_written(sparse, row);
        if (ctr_decay(&sparse->config->ctr, row)) {
            ++*next;
        } else {
            ctr_destroy(&sparse->ctr, row);
            hash_table_remove(rows, *next);
            sparse->incarnation++;
        }
    }
    if (is_ctr(sparse) && *next < rows->count)
        return true;
    hash_table_trim(rows);
    return false;
}

size_t sparse_table_bytes(const struct sparse_table *sparse)
{
    return hash_table_bytes(&sparse->rows) + sparse->ctr.used * sparse->ctr.embedx_size;
}
