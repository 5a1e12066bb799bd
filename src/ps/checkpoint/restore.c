#include "ps/checkpoint/restore.h"

#include "ps/checkpoint/files.h"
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

struct row_target {
    struct shard *shard;
    struct share share;
};

static bool take_rows(void *context, const char *bytes, size_t length, size_t *taken,
                      struct error *error)
{
    const struct row_target *target = context;
    return records_unpack(target->shard, target->share, bytes, length, taken, error);
}

/* So that the index is built once. The files' lengths bound what a manifest can make us ask for. */
static void reserve_for(const struct manifest *manifest, const struct saved_table *saved,
                        struct row_target target)
{
    uint64_t rows = 0;
    for (int i = 0; i < saved->part_count; i++) {
        const struct saved_part *part = &saved->parts[i];
        uint64_t fitting = part->files[0].bytes / record_least_size(&saved->config);
        rows += part->rows < fitting ? part->rows : fitting;
        if (part->file_count && shares_overlap(part->share, target.share) &&
            !saved_file_is_there(manifest->dir, &part->files[0]))
            return;
    }
    rows /= target.share.of;
    if (rows < target.shard->most_rows)
        rows_reserve(&target.shard->rows, rows);
}

bool restore_rows(const struct manifest *manifest, const struct saved_table *saved,
                  struct share share, struct shard *shard, struct error *error)
{
    struct row_target target = {shard, share};
    struct file_reader reader = {take_rows, &target, record_largest_size(shard->table)};
    reserve_for(manifest, saved, target);
    for (int i = 0; i < saved->part_count; i++) {
        const struct saved_part *part = &saved->parts[i];
        for (int j = 0; shares_overlap(part->share, share) && j < part->file_count; j++)
            if (!file_read_saved(manifest->dir, &part->files[j], reader, error))
                return false;
    }
    return true;
}

struct element_target {
    const struct dense_part *dense;
    size_t next; /* the element that the file has come to */
};

static bool take_elements(void *context, const char *bytes, size_t length, size_t *taken,
                          struct error *error)
{
    (void)error;
    struct element_target *target = context;
    struct span span = target->dense->span;
    size_t size = dense_record_floats(target->dense->table) * sizeof(float);
    for (*taken = 0; length - *taken >= size; *taken += size, target->next++)
        if (target->next >= span.first && target->next - span.first < span.count)
            dense_unpack(target->dense, target->next - span.first, (const float *)(bytes + *taken));
    return true;
}

bool restore_elements(const struct manifest *manifest, const struct saved_table *saved,
                      const struct table_config *table, struct share share,
                      struct dense_part *dense, struct error *error)
{
    size_t size = saved->parts[0].size;
    if (size == 0)
        return true;
    if (!dense_make(dense, table, size, share, error))
        return false;
    dense->has_values = true;
    for (int i = 0; i < saved->part_count; i++) {
        const struct saved_part *part = &saved->parts[i];
        struct element_target target = {dense, share_span(part->share, size).first};
        struct file_reader reader = {take_elements, &target,
                                     dense_record_floats(table) * sizeof(float)};
        if (!shares_overlap(part->share, share))
            continue;
        dense->progress = part->progress;
        if (part->file_count && !file_read_saved(manifest->dir, part->files, reader, error))
            return false;
    }
    return true;
}
