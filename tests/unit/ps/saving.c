#include "saving.h"

#include "../testing.h"

#include "ps/checkpoint/destination.h"
#include "ps/checkpoint/restore.h"
#include "ps/checkpoint/snapshot.h"

#include <stdlib.h>

enum {
    KEYS = 1000
};

struct arena arena;
struct error error;

struct table_config sparse_table(enum sparse_rule_kind rule, size_t dim)
{
    return (struct table_config){
        4, TABLE_SPARSE, dim, 9, sparse_rule_defaults(rule), .paddle_shards = 1};
}

struct table_config ctr_table(enum ctr_layout layout, enum sparse_rule_kind rule,
                              enum sparse_rule_kind embedx_rule)
{
    struct table_config table = sparse_table(rule, 3);
    table.kind = TABLE_CTR;
    table.ctr = ctr_config_defaults(layout, sparse_rule_defaults(embedx_rule));
    table.ctr.embedx_threshold = 1.5;
    return table;
}

struct table_config dense_table(enum dense_rule_kind rule, size_t size)
{
    return (struct table_config){4, TABLE_DENSE, size, .dense_rule = dense_rule_defaults(rule)};
}

struct cut cut_new(const struct table_config *table, struct threads threads,
                   struct shard_limit limit)
{
    struct cut cut = {table};
    size_t servers = 0;
    while (servers < CUT_SERVERS && threads.of[servers])
        servers++;
    for (size_t i = 0; i < servers; i++)
        for (size_t j = 0; j < threads.of[i]; j++)
            cut.shares[cut.count++] =
                (struct share){i * threads.of[i] + j, servers * threads.of[i]};
    for (size_t i = 0; table->kind != TABLE_DENSE && i < cut.count; i++)
        shard_init(&cut.shards[i], table, limit);
    return cut;
}

void cut_free(struct cut *cut)
{
    for (size_t i = 0; i < cut->count; i++) {
        shard_clear(&cut->shards[i]);
        dense_free(&cut->parts[i]);
    }
}

struct shard *cut_shard(struct cut *cut, uint64_t key)
{
    size_t i = 0;
    while (i + 1 < cut->count && !share_has_key(cut->shares[i], key))
        i++;
    return &cut->shards[i];
}

struct row *cut_row(struct cut *cut, uint64_t key)
{
    const struct rows *rows = &cut_shard(cut, key)->rows;
    uint32_t number = rows_find(rows, key);
    return number == NO_ROW ? NULL : rows_at(rows, number);
}

size_t cut_rows(const struct cut *cut)
{
    size_t rows = 0;
    for (size_t i = 0; i < cut->count; i++)
        rows += cut->shards[i].rows.count;
    return rows;
}

void cut_push(struct cut *cut, uint64_t key, const float *gradient)
{
    assert_true(shard_make_room(cut_shard(cut, key), &key, 1, &error));
    shard_push(cut_shard(cut, key), &key, 1, gradient);
}

static void step_elements(struct cut *cut, const float *gradient)
{
    for (size_t i = 0; i < cut->count; i++) {
        struct dense_part *part = &cut->parts[i];
        if (!part->size)
            assert_true(dense_make(part, cut->table, cut->table->dim, cut->shares[i], &error));
        part->has_values = true;
        dense_update(part, gradient + part->span.first);
    }
}

void cut_train(struct cut *cut, uint64_t seed, int pushes)
{
    const struct table_config *table = cut->table;
    size_t width = table_push_width(table);
    float *gradient = xcalloc(width, sizeof *gradient);
    for (int i = 0; i < (table->kind == TABLE_DENSE ? 1 : pushes); i++) {
        for (size_t j = 0; j < width; j++)
            gradient[j] = noise(&seed);
        if (table->kind == TABLE_CTR) {
            float *counts = gradient + table_unsummed_columns(table);
            counts[0] = (float)(1 + pick(&seed, 3));
            counts[1] = (float)pick(&seed, 2);
        }
        if (table->kind == TABLE_DENSE)
            step_elements(cut, gradient);
        else /* which gives the keys 0 and UINT64_MAX too */
            cut_push(cut, pick(&seed, KEYS) * UINT64_MAX, gradient);
    }
    free(gradient);
}

static void write_parts(struct cut *cut, struct snapshot snapshot, struct saved_table *saved)
{
    for (size_t i = 0; i < cut->count; i++, snapshot.deltas++) {
        struct saved_part *part = &saved->parts[i];
        *part = (struct saved_part){cut->table->id, cut->shares[i]};
        assert_true(cut->table->kind == TABLE_DENSE
                        ? snapshot_elements(&snapshot, &cut->parts[i], part, &error)
                        : snapshot_rows(&snapshot, &cut->shards[i], part, &error));
    }
    assert_true(saved_table_is_complete(saved));
}

const struct saved_table *cut_save(struct cut *cut, const char *path, struct save save)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct buffer deltas[CUT_SHARES] = {0};
    struct destination destination;
    struct saved_table *saved = arena_alloc(&arena, 1, sizeof *saved);
    *saved = (struct saved_table){*cut->table, save.mode,
                                  arena_alloc(&arena, cut->count, sizeof *saved->parts),
                                  (int)cut->count};
    assert_true(destination_open(&destination, path, 0, &error));
    struct manifest earlier = {0}; /* the destination's own would go with it */
    if (save.is_incremental)
        manifest_read(&earlier, &arena, path, &error);
    struct snapshot snapshot = {
        path,   destination.dir, save.mode, &lock, manifest_find(&earlier, cut->table->id),
        &arena, deltas};
    write_parts(cut, snapshot, saved);
    struct manifest manifest = {.tables = saved, .table_count = 1};
    if (!save.is_abandoned)
        assert_true(destination_commit(&destination, &manifest, save.keep, &error));
    for (size_t i = 0; i < cut->count; i++, snapshot.deltas++) {
        if (cut->table->kind == TABLE_CTR && !save.is_abandoned)
            snapshot_settle(&snapshot, &cut->shards[i]);
        buffer_free(snapshot.deltas);
    }
    destination_close(&destination);
    return saved;
}

bool cut_load(struct cut *cut, const char *path)
{
    struct arena own = {0};
    struct manifest manifest;
    const struct saved_table *saved = NULL;
    bool ok = manifest_read(&manifest, &own, path, &error) == MANIFEST_GOOD &&
              (saved = restore_find(&manifest, cut->table, &error));
    for (size_t i = 0; ok && i < cut->count; i++)
        ok = cut->table->kind == TABLE_DENSE
                 ? restore_elements(&manifest, saved, cut->table, cut->shares[i], &cut->parts[i],
                                    &error)
                 : restore_rows(&manifest, saved, cut->shares[i], &cut->shards[i], &error);
    arena_free(&own);
    return ok;
}

/* From the rows themselves, so that a mistake in packing them cannot cancel out. */
static void expect_row(const struct shard *shard, const struct row *row, struct cut *actual)
{
    const struct row *other = cut_row(actual, row->key);
    size_t bytes = shard->rows.row_size - sizeof *row;
    assert_non_null(other);
    if (shard->table->kind != TABLE_CTR) {
        assert_memory_equal(row->values, other->values, bytes);
        return;
    }
    const float *embedx = ctr_embedx(&shard->ctr, row);
    const float *other_embedx = ctr_embedx(&cut_shard(actual, row->key)->ctr, other);
    assert_memory_equal(row->values, other->values, offsetof(struct ctr_row, embedx));
    assert_memory_equal(ctr_counters(row)->embed, ctr_counters(other)->embed,
                        bytes - sizeof(struct ctr_row));
    assert_int_equal(!embedx, !other_embedx);
    if (embedx)
        assert_memory_equal(embedx, other_embedx, shard->ctr.embedx_size);
}

static struct buffer list_elements(const struct cut *cut)
{
    struct buffer all = {0};
    for (const struct dense_part *part = cut->parts; part < cut->parts + cut->count; part++) {
        size_t bytes = dense_record_floats(cut->table) * sizeof(float);
        for (size_t i = 0; i < part->span.count; i++)
            dense_pack(part, i, (float *)buffer_extend(&all, bytes));
    }
    return all;
}

void expect_same(struct cut *expected, struct cut *actual)
{
    assert_int_equal(cut_rows(actual), cut_rows(expected));
    for (const struct shard *shard = expected->shards; shard < expected->shards + expected->count;
         shard++)
        for (uint32_t i = 0; i < shard->rows.count; i++)
            expect_row(shard, rows_at(&shard->rows, i), actual);
    struct buffer elements[] = {list_elements(expected), list_elements(actual)};
    assert_int_equal(elements[0].length, elements[1].length);
    assert_memory_equal(elements[0].data, elements[1].data, elements[0].length);
    for (size_t i = 0; i < actual->count; i++)
        assert_memory_equal(&actual->parts[i].progress, &expected->parts[0].progress,
                            sizeof(struct dense_progress));
    buffer_free(&elements[0]);
    buffer_free(&elements[1]);
}

void expect_to_load_as(struct cut *expected, const char *path, struct threads threads)
{
    struct cut loaded = cut_new(expected->table, threads, (struct shard_limit){0});
    if (!cut_load(&loaded, path))
        assert_string_equal(error.message, "");
    expect_same(expected, &loaded);
    cut_free(&loaded);
}
