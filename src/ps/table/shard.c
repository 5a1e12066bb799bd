#include "ps/table/shard.h"

#include "ps/rules/vectors.h"
#include "ps/table/floats.h"

#include <sodium.h>
#include <string.h>

enum {
    /* For each row, while one index is being built beside another. */
    MAX_INDEX_BYTES = 14,
    HOTTEST = 255,
    AMPLE_ROOM = 16, /* times what is asked for */
};

static bool is_ctr(const struct shard *shard)
{
    return shard->table->kind == TABLE_CTR;
}

static bool is_padding(const struct shard *shard, uint64_t key)
{
    return key == 0 && is_ctr(shard);
}

size_t table_pull_width(const struct table_config *table)
{
    return table->kind == TABLE_CTR ? ctr_pull_width(table) : table->dim;
}

size_t table_push_width(const struct table_config *table)
{
    return table->kind == TABLE_CTR ? ctr_push_width(table) : table->dim;
}

void shard_init(struct shard *shard, const struct table_config *table, struct shard_limit limit)
{
    *shard = (struct shard){.table = table, .evicts = limit.evicts, .most_rows = MAX_ROWS};
    randombytes_buf(&shard->lineage, sizeof shard->lineage);
    shard->update = sparse_rule_update(&table->rule, instructions_available());
    rows_init(&shard->rows,
              is_ctr(shard) ? ctr_row_floats(table) : sparse_rule_width(&table->rule, table->dim));
    if (is_ctr(shard))
        ctr_store_init(&shard->ctr, table);
    /* Every key may earn its embedx, and then it would be too late to refuse it. */
    size_t fitting =
        limit.bytes / (shard->rows.row_size + MAX_INDEX_BYTES + shard->ctr.embedx_size);
    if (limit.bytes && fitting < MAX_ROWS)
        shard->most_rows = fitting;
}

void shard_clear(struct shard *shard)
{
    rows_free(&shard->rows);
    ctr_store_free(&shard->ctr);
    shard->lineage++;
}

typedef void key_task(struct shard *shard, uint64_t key, struct row *row, float *values);

/* Gives each key to `task` with its row, or with NULL where that is not found at once. */
INLINED void for_each_key(struct shard *shard, struct search_request request, float *values,
                          size_t width, key_task *task)
{
    struct search search;
    size_t row_size = shard->rows.row_size;
    request.rows = &shard->rows;
    for (size_t first = 0; search_run(&search, &request, first); first += SEARCH_RUN) {
        const uint64_t *keys = request.keys + first;
        for (size_t i = 0, count = search.count; i < count; i++, values += width)
            task(shard, keys[i], search_take(&search, i, keys[i], row_size), values);
    }
}

static struct row *find_row(const struct shard *shard, uint64_t key)
{
    uint32_t number = rows_find(&shard->rows, key);
    return number == NO_ROW ? NULL : rows_at(&shard->rows, number);
}

static size_t count_unknown(const struct shard *shard, const uint64_t *keys, size_t count)
{
    struct search search;
    struct search_request request = {&shard->rows, keys, count};
    size_t unknown = 0;
    for (size_t i = 0; i < count; i++) {
        if (i % SEARCH_RUN == 0)
            search_run(&search, &request, i);
        unknown += !search_take(&search, i % SEARCH_RUN, keys[i], shard->rows.row_size) &&
                   !find_row(shard, keys[i]) && !is_padding(shard, keys[i]);
    }
    return unknown;
}

static bool can_be_full(const struct shard *shard)
{
    return !shard->evicts || shard->most_rows == 0;
}

static size_t unreserved_room(const struct shard *shard)
{
    size_t room = shard->most_rows - shard->rows.count;
    return room > shard->reserved ? room - shard->reserved : 0;
}

static bool has_room(const struct shard *shard, size_t unknown, struct error *error)
{
    return unknown <= unreserved_room(shard) ||
           fail(
               error, ERROR_TABLE_FULL,
               "table %d is full: the memory_limit gives a thread %zu rows of it, and one that has "
               "%u was asked for %zu more; raise the memory limit, add servers, or let it evict",
               shard->table->id, shard->most_rows, shard->rows.count, shard->reserved + unknown);
}

bool shard_reserve(struct shard *shard, const uint64_t *keys, size_t count, size_t *reserved,
                   struct error *error)
{
    if (!can_be_full(shard))
        return true;
    /* With ample room, the keys need not be looked up. */
    bool is_ample = shard->reserved + count <= unreserved_room(shard) / AMPLE_ROOM;
    size_t unknown = is_ample ? count : count_unknown(shard, keys, count);
    if (!has_room(shard, unknown, error))
        return false;
    shard->reserved += unknown;
    *reserved += unknown;
    return true;
}

bool shard_make_room(struct shard *shard, const uint64_t *keys, size_t count, struct error *error)
{
    size_t room = shard->most_rows - shard->rows.count;
    if (can_be_full(shard) && count > unreserved_room(shard) &&
        !has_room(shard, count_unknown(shard, keys, count), error))
        return false;
    if (rows_reserve(&shard->rows, count < room ? count : room) &&
        (!is_ctr(shard) || ctr_store_reserve(&shard->ctr, count)))
        return true;
    return fail(error, ERROR_FAILED, "table %d cannot grow: the server is out of memory",
                shard->table->id);
}

static void initial_weights(const struct table_config *table, uint64_t key, float *weights)
{
    sparse_rule_initial_weights(&table->rule, (struct row_origin){table->seed, key}, weights,
                                table->dim);
}

uint32_t shard_take_row(struct shard *shard, uint64_t key)
{
    if (shard->rows.count < shard->most_rows)
        return rows_add(&shard->rows, key);
    uint32_t number = rows_coldest(&shard->rows);
    if (is_ctr(shard))
        ctr_destroy(&shard->ctr, rows_at(&shard->rows, number));
    rows_rekey(&shard->rows, number, key);
    shard->evicted++;
    shard->lineage++;
    return number;
}

__attribute__((noinline)) static struct row *find_or_create(struct shard *shard, uint64_t key)
{
    struct row *row = find_row(shard, key);
    if (row)
        return row;
    row = rows_at(&shard->rows, shard_take_row(shard, key));
    shard_mark_written(shard, row);
    if (is_ctr(shard)) {
        ctr_create(&shard->ctr, row);
    } else {
        initial_weights(shard->table, key, row->values);
        sparse_rule_initial_state(&shard->table->rule, row->values, shard->table->dim);
    }
    return row;
}

INLINED struct row *use_row(struct shard *shard, uint64_t key, struct row *row)
{
    row = row ? row : find_or_create(shard, key);
    /* Otherwise a pull leaves its cache lines clean. */
    if (shard->evicts && row->heat < HOTTEST)
        row->heat++;
    return row;
}

INLINED void peek_at(struct shard *shard, uint64_t key, struct row *row, float *values)
{
    const struct table_config *table = shard->table;
    row = row ? row : find_row(shard, key);
    if (!row && is_ctr(shard))
        memset(values, 0, ctr_pull_width(table) * sizeof *values);
    else if (!row)
        initial_weights(table, key, values);
    else if (is_ctr(shard))
        ctr_pull(&shard->ctr, row, values);
    else
        copy_floats(values, row->values, table->dim);
}

INLINED void pull_from(struct shard *shard, uint64_t key, struct row *row, float *values)
{
    copy_floats(values, use_row(shard, key, row)->values, shard->table->dim);
}

INLINED void push_to(struct shard *shard, uint64_t key, struct row *row, float *gradient)
{
    row = use_row(shard, key, row);
    shard_mark_written(shard, row);
    shard->update(&shard->table->rule, row->values, gradient, shard->table->dim, 1);
}

INLINED void push_to_ctr(struct shard *shard, uint64_t key, struct row *row, float *pushed)
{
    if (is_padding(shard, key))
        return;
    row = use_row(shard, key, row);
    shard_mark_written(shard, row);
    ctr_push(&shard->ctr, row, pushed);
}

INLINED void add_to(struct shard *shard, uint64_t key, struct row *row,
                    float *amounts) // NOLINT(readability-non-const-parameter)
{
    row = use_row(shard, key, row);
    shard_mark_written(shard, row);
    for (size_t i = 0; i < shard->table->dim; i++)
        row->values[i] = sparse_rule_bound(&shard->table->rule, row->values[i] + amounts[i]);
}

void shard_peek(const struct shard *shard, const uint64_t *keys, size_t count, float *values)
{
    struct search_request request = {NULL, keys, count, shard->recent};
    for_each_key((struct shard *)shard, request, values, table_pull_width(shard->table), peek_at);
}

void shard_pull(struct shard *shard, const uint64_t *keys, size_t count, float *values)
{
    struct search_request request = {NULL, keys, count, shard->recent};
    if (is_ctr(shard))
        shard_peek(shard, keys, count, values);
    else
        for_each_key(shard, request, values, shard->table->dim, pull_from);
}

void shard_push(struct shard *shard, const uint64_t *keys, size_t count, const float *gradients)
{
    struct search_request request = {NULL, keys, count, shard->recent, true};
    if (is_ctr(shard))
        for_each_key(shard, request, (float *)gradients, ctr_push_width(shard->table), push_to_ctr);
    else
        for_each_key(shard, request, (float *)gradients, shard->table->dim, push_to);
}

void shard_add(struct shard *shard, const uint64_t *keys, size_t count, const float *amounts)
{
    for_each_key(shard, (struct search_request){NULL, keys, count}, (float *)amounts,
                 shard->table->dim, add_to);
}

uint32_t shard_begin_epoch(struct shard *shard)
{
    if (shard->epoch == LAST_EPOCH) {
        shard->epoch = 0;
        shard->lineage++;
    }
    return shard->epoch++;
}

bool shard_shrink(struct shard *shard, uint32_t *next, size_t count)
{
    struct rows *rows = &shard->rows;
    for (; is_ctr(shard) && count > 0 && *next < rows->count; count--) {
        struct row *row = rows_at(rows, *next);
        shard_mark_written(shard, row);
        if (ctr_decay(&shard->table->ctr, row)) {
            ++*next;
        } else {
            ctr_destroy(&shard->ctr, row);
            rows_remove(rows, *next);
            shard->lineage++;
        }
    }
    if (is_ctr(shard) && *next < rows->count)
        return true;
    rows_trim(rows);
    return false;
}

size_t shard_bytes(const struct shard *shard)
{
    return rows_bytes(&shard->rows) + shard->ctr.used * shard->ctr.embedx_size;
}
