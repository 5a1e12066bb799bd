#include "ps/checkpoint/restore.h"

#include "ps/checkpoint/saved_file.h"
#include "ps/config/table_fields.h"
#include "ps/table/record.h"

#include <inttypes.h>

const struct saved_table *restore_find(const struct manifest *manifest,
                                       const struct table_config *table, struct error *error)
{
    const struct saved_table *saved = manifest_find(manifest, table->id);
    struct arena arena = {0};
    uint64_t size = saved && table->kind == TABLE_DENSE ? saved->parts[0].size : 0;
    error->kind = 0;
    if (!saved)
        error_set(error, ERROR_INVALID, "the checkpoint at %s has no table %d", manifest->dir,
                  table->id);
    else if (!table_configs_match(&saved->config, table))
        error_set(error, ERROR_INVALID, "table %d is %s in the checkpoint at %s, and %s here",
                  table->id, table_summary(&arena, &saved->config), manifest->dir,
                  table_summary(&arena, table));
    else if (size && table->dim && size != table->dim)
        error_set(error, ERROR_INVALID,
                  "dense table %d has %" PRIu64 " elements in the checkpoint at %s, and %zu here",
                  table->id, size, manifest->dir, table->dim);
    arena_free(&arena);
    return error->kind ? NULL : saved;
}

struct restore_row_target {
    struct sparse_table *sparse;
    struct partition partition;
};

static bool consume_rows(void *context, const char *bytes, size_t length, size_t *consumed,
                         struct error *error)
{
    const struct restore_row_target *target = context;
    return records_unpack(target->sparse, target->partition, bytes, length, consumed, error);
}

/* Reserves all rows, so that the index is built once. The files' lengths bound what a manifest can
 * make it allocate. */
static void reserve_for(const struct manifest *manifest, const struct saved_table *saved,
                        struct restore_row_target target)
{
    uint64_t rows = 0;
    for (int i = 0; i < saved->part_count; i++) {
        const struct saved_part *part = &saved->parts[i];
        uint64_t max_in_file = part->files[0].bytes / record_min_size(&saved->config);
        rows += part->rows < max_in_file ? part->rows : max_in_file;
        if (part->file_count && partitions_overlap(part->partition, target.partition) &&
            !saved_file_exists(manifest->dir, &part->files[0]))
            return;
    }
    rows /= target.partition.total;
    if (rows < target.sparse->max_rows)
        hash_table_reserve(&target.sparse->rows, rows);
}

bool restore_rows(const struct manifest *manifest, const struct saved_table *saved,
                  struct partition partition, struct sparse_table *sparse, struct error *error)
{
    struct restore_row_target target = {sparse, partition};
    struct saved_file_reader reader = {.consume = consume_rows,
                                       .context = &target,
                                       .max_record_size = record_max_size(sparse->config)};
    reserve_for(manifest, saved, target);
    for (int i = 0; i < saved->part_count; i++) {
        const struct saved_part *part = &saved->parts[i];
        for (int j = 0; partitions_overlap(part->partition, partition) && j < part->file_count; j++)
            if (!saved_file_read(manifest->dir, &part->files[j], reader, error))
                return false;
    }
    return true;
}

struct restore_element_target {
    const struct dense_table *dense;
    size_t next; /* the element that the file has come to */
};

static bool consume_elements(void *context, const char *bytes, size_t length, size_t *consumed,
                             struct error *error)
{
    (void)error;
    struct restore_element_target *target = context;
    struct index_span span = target->dense->span;
    size_t size = dense_record_floats(target->dense->config) * sizeof(float);
    for (*consumed = 0; length - *consumed >= size; *consumed += size, target->next++)
        if (target->next >= span.first && target->next - span.first < span.count)
            dense_unpack(target->dense, target->next - span.first,
                         (const float *)(bytes + *consumed));
    return true;
}

bool restore_elements(const struct manifest *manifest, const struct saved_table *saved,
                      const struct table_config *table, struct partition partition,
                      struct dense_table *dense, struct error *error)
{
    size_t size = saved->parts[0].size;
    if (size == 0)
        return true;
    if (!dense_table_init(dense, table, size, partition, error))
        return false;
    dense->has_values = true;
    for (int i = 0; i < saved->part_count; i++) {
        const struct saved_part *part = &saved->parts[i];
        struct restore_element_target target = {dense, partition_span(part->partition, size).first};
        struct saved_file_reader reader = {.consume = consume_elements,
                                           .context = &target,
                                           .max_record_size =
                                               dense_record_floats(table) * sizeof(float)};
        if (!partitions_overlap(part->partition, partition))
            continue;
        dense->progress = part->progress;
        if (part->file_count && !saved_file_read(manifest->dir, part->files, reader, error))
            return false;
    }
    return true;
}
