#include "saving.h"

#include "../testing.h"

#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/snapshot.h"

#include <stdlib.h>

enum {
    KEYS = 1000
};

struct arena arena;
struct error error;

struct table_config sparse_config(enum sparse_rule_kind rule, size_t dim)
{
    return (struct table_config){.id = 4,
                                 .kind = TABLE_SPARSE,
                                 .dim = dim,
                                 .seed = 9,
                                 .rule = sparse_rule_defaults(rule),
                                 .paddle_shards = 1};
}

struct table_config ctr_table_config(enum ctr_layout layout, enum sparse_rule_kind rule,
                                     enum sparse_rule_kind embedx_rule)
{
    struct table_config table = sparse_config(rule, 3);
    table.kind = TABLE_CTR;
    table.ctr = ctr_config_defaults(layout, sparse_rule_defaults(embedx_rule));
    table.ctr.embedx_threshold = 1.5;
    return table;
}

struct table_config dense_config(enum dense_rule_kind rule, size_t size)
{
    return (struct table_config){
        .id = 4, .kind = TABLE_DENSE, .dim = size, .dense_rule = dense_rule_defaults(rule)};
}

struct split_table split_new(const struct table_config *table, struct threads threads,
                             struct table_limit limit)
{
    struct split_table split = {table};
    size_t servers = 0;
    while (servers < SPLIT_SERVERS && threads.per_server[servers])
        servers++;
    for (size_t i = 0; i < servers; i++)
        for (size_t j = 0; j < threads.per_server[i]; j++)
            split.partitions[split.count++] =
                (struct partition){i * threads.per_server[i] + j, servers * threads.per_server[i]};
    for (size_t i = 0; table->kind != TABLE_DENSE && i < split.count; i++)
        sparse_table_init(&split.sparse[i], table, limit);
    return split;
}

void split_free(struct split_table *split)
{
    for (size_t i = 0; i < split->count; i++) {
        sparse_table_clear(&split->sparse[i]);
        dense_table_free(&split->parts[i]);
    }
}

struct sparse_table *split_shard(struct split_table *split, uint64_t key)
{
    size_t i = 0;
    while (i + 1 < split->count && !partition_has_key(split->partitions[i], key))
        i++;
    return &split->sparse[i];
}

struct sparse_row *split_row(struct split_table *split, uint64_t key)
{
    const struct hash_table *rows = &split_shard(split, key)->rows;
    uint32_t number = hash_table_find(rows, key);
    return number == NO_ROW ? NULL : hash_table_row(rows, number);
}

size_t split_rows(const struct split_table *split)
{
    size_t rows = 0;
    for (size_t i = 0; i < split->count; i++)
        rows += split->sparse[i].rows.count;
    return rows;
}

void split_push(struct split_table *split, uint64_t key, const float *gradient)
{
    assert_true(sparse_table_make_room(split_shard(split, key), &key, 1, &error));
    sparse_table_push(split_shard(split, key), &key, 1, gradient);
}

static void step_elements(struct split_table *split, const float *gradient)
{
    for (size_t i = 0; i < split->count; i++) {
        struct dense_table *part = &split->parts[i];
        if (!part->size)
            assert_true(dense_table_init(part, split->table, split->table->dim,
                                         split->partitions[i], &error));
        part->has_values = true;
        dense_update(part, gradient + part->span.first);
    }
}

void split_train(struct split_table *split, uint64_t seed, int pushes)
{
    const struct table_config *table = split->table;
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
            step_elements(split, gradient);
        else /* which gives the keys 0 and UINT64_MAX too */
            split_push(split, pick(&seed, KEYS) * UINT64_MAX, gradient);
    }
    free(gradient);
}

static void write_parts(struct split_table *split, struct table_snapshot snapshot,
                        struct saved_table *saved)
{
    for (size_t i = 0; i < split->count; i++, snapshot.deltas++) {
        struct saved_part *part = &saved->parts[i];
        *part = (struct saved_part){.table = split->table->id, .partition = split->partitions[i]};
        assert_true(split->table->kind == TABLE_DENSE
                        ? snapshot_elements(&snapshot, &split->parts[i], part, &error)
                        : snapshot_rows(&snapshot, &split->sparse[i], part, &error));
    }
    assert_true(saved_table_is_complete(saved));
}

const struct saved_table *split_save(struct split_table *split, const char *path, struct save save)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    struct buffer deltas[SPLIT_PARTITIONS] = {0};
    struct save_txn txn;
    struct saved_table *saved = arena_alloc(&arena, 1, sizeof *saved);
    *saved = (struct saved_table){.config = *split->table,
                                  .mode = save.mode,
                                  .parts = arena_alloc(&arena, split->count, sizeof *saved->parts),
                                  .part_count = (int)split->count};
    assert_true(save_txn_begin(&txn, path, 0, &error));
    struct manifest earlier = {0}; /* the transaction's own is freed with it */
    if (save.is_incremental)
        manifest_read(&earlier, &arena, path, &error);
    struct table_snapshot snapshot = {.checkpoint = path,
                                      .dir = txn.dir,
                                      .mode = save.mode,
                                      .lock = &lock,
                                      .earlier = manifest_find(&earlier, split->table->id),
                                      .arena = &arena,
                                      .deltas = deltas};
    write_parts(split, snapshot, saved);
    struct manifest manifest = {.tables = saved, .table_count = 1};
    if (!save.is_abandoned)
        assert_true(save_txn_commit(&txn, &manifest, save.keep, &error));
    for (size_t i = 0; i < split->count; i++, snapshot.deltas++) {
        if (split->table->kind == TABLE_CTR && !save.is_abandoned)
            snapshot_apply_mode(&snapshot, &split->sparse[i]);
        buffer_free(snapshot.deltas);
    }
    save_txn_close(&txn);
    return saved;
}

bool split_load(struct split_table *split, const char *path)
{
    struct arena own = {0};
    struct manifest manifest;
    const struct saved_table *saved = NULL;
    bool ok = manifest_read(&manifest, &own, path, &error) == MANIFEST_GOOD &&
              (saved = restore_find(&manifest, split->table, &error));
    for (size_t i = 0; ok && i < split->count; i++)
        ok = split->table->kind == TABLE_DENSE
                 ? restore_elements(&manifest, saved, split->table, split->partitions[i],
                                    &split->parts[i], &error)
                 : restore_rows(&manifest, saved, split->partitions[i], &split->sparse[i], &error);
    arena_free(&own);
    return ok;
}

/* From the rows themselves, so that a mistake in packing them cannot cancel out. */
static void expect_row(const struct sparse_table *sparse, const struct sparse_row *row,
                       struct split_table *actual)
{
    const struct sparse_row *other = split_row(actual, row->key);
    size_t bytes = sparse->rows.row_size - sizeof *row;
    assert_non_null(other);
    if (sparse->config->kind != TABLE_CTR) {
        assert_memory_equal(row->values, other->values, bytes);
        return;
    }
    const float *embedx = ctr_embedx(&sparse->ctr, row);
    const float *other_embedx = ctr_embedx(&split_shard(actual, row->key)->ctr, other);
    assert_memory_equal(row->values, other->values, offsetof(struct ctr_row, embedx));
    assert_memory_equal(ctr_counters(row)->embed, ctr_counters(other)->embed,
                        bytes - sizeof(struct ctr_row));
    assert_int_equal(!embedx, !other_embedx);
    if (embedx)
        assert_memory_equal(embedx, other_embedx, sparse->ctr.embedx_size);
}

static struct buffer list_elements(const struct split_table *split)
{
    struct buffer all = {0};
    for (const struct dense_table *part = split->parts; part < split->parts + split->count;
         part++) {
        size_t bytes = dense_record_floats(split->table) * sizeof(float);
        for (size_t i = 0; i < part->span.count; i++)
            dense_pack(part, i, (float *)buffer_extend(&all, bytes));
    }
    return all;
}

void expect_same(struct split_table *expected, struct split_table *actual)
{
    assert_int_equal(split_rows(actual), split_rows(expected));
    for (const struct sparse_table *sparse = expected->sparse;
         sparse < expected->sparse + expected->count; sparse++)
        for (uint32_t i = 0; i < sparse->rows.count; i++)
            expect_row(sparse, hash_table_row(&sparse->rows, i), actual);
    struct buffer elements[] = {list_elements(expected), list_elements(actual)};
    assert_int_equal(elements[0].length, elements[1].length);
    assert_memory_equal(elements[0].data, elements[1].data, elements[0].length);
    for (size_t i = 0; i < actual->count; i++)
        assert_memory_equal(&actual->parts[i].progress, &expected->parts[0].progress,
                            sizeof(struct dense_progress));
    buffer_free(&elements[0]);
    buffer_free(&elements[1]);
}

void expect_to_load_as(struct split_table *expected, const char *path, struct threads threads)
{
    struct split_table loaded = split_new(expected->table, threads, (struct table_limit){0});
    if (!split_load(&loaded, path))
        assert_string_equal(error.message, "");
    expect_same(expected, &loaded);
    split_free(&loaded);
}
