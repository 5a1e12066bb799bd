#include "ps/checkpoint/snapshot.h"

#include "ps/checkpoint/saved_file.h"
#include "ps/config/table_fields.h"
#include "ps/table/record.h"

#include <inttypes.h>
#include <stdlib.h>

/* Pushes that come during the save add to the score, so it is lowered and not set to 0. */
struct saved_delta {
    packed_key key;
    float score;
};

struct snapshot_cursor {
    const struct table_snapshot *snapshot;
    struct sparse_table *sparse;
    uint32_t next, end;
    uint32_t first_epoch; /* older rows are in the base already */
    uint64_t rows;        /* that the checkpoint will have */
};

const char *saved_file_name(struct arena *arena, const char *dir, const struct saved_part *part)
{
    return arena_printf(arena, "%s/table-%d.part-%zu-of-%zu", dir, part->table,
                        part->partition.index, part->partition.total);
}

static void record_delta(const struct table_snapshot *snapshot, struct row_record *record)
{
    struct ctr_row *counters = (struct ctr_row *)record->values;
    buffer_append(snapshot->deltas, &(struct saved_delta){record->key, counters->delta_score},
                  sizeof(struct saved_delta));
    if (snapshot->mode == SAVE_BASE)
        counters->delta_score = 0;
}

static size_t copy_rows(struct snapshot_cursor *cursor, char *bytes)
{
    const struct table_snapshot *snapshot = cursor->snapshot;
    const struct table_config *table = cursor->sparse->config;
    bool is_filtered = table->kind == TABLE_CTR && !save_is_whole(snapshot->mode);
    size_t length = 0;
    pthread_mutex_lock(snapshot->lock);
    for (int i = 0; i < ROWS_PER_LOCK && cursor->next < cursor->end && length < FILE_CHUNK; i++) {
        const struct sparse_row *row = hash_table_row(&cursor->sparse->rows, cursor->next++);
        struct row_record *record = (struct row_record *)(bytes + length);
        if (is_filtered && !ctr_is_saved(&table->ctr, row, snapshot->mode))
            continue;
        cursor->rows++;
        if (row->written < cursor->first_epoch)
            continue;
        length += record_pack(cursor->sparse, row, record);
        if (is_filtered)
            record_delta(snapshot, record);
    }
    pthread_mutex_unlock(snapshot->lock);
    return length;
}

/* Once the incremental files outweigh the full one, a new full file is faster to load. */
static bool is_good_base(const char *checkpoint, const struct saved_part *earlier)
{
    uint64_t later_bytes = 0;
    for (int i = 0; i < earlier->file_count; i++) {
        later_bytes += i ? earlier->files[i].bytes : 0;
        if (!saved_file_exists(checkpoint, &earlier->files[i]))
            return false;
    }
    return earlier->file_count < MAX_PART_FILES && later_bytes < earlier->files[0].bytes;
}

static const struct saved_part *find_base(const struct table_snapshot *snapshot,
                                          const struct saved_part *part)
{
    const struct saved_table *earlier = snapshot->earlier;
    if (!earlier || !save_is_whole(earlier->mode) || !save_is_whole(snapshot->mode))
        return NULL;
    for (int i = 0; i < earlier->part_count; i++)
        if (earlier->parts[i].incarnation == part->incarnation)
            return is_good_base(snapshot->checkpoint, &earlier->parts[i]) ? &earlier->parts[i]
                                                                          : NULL;
    return NULL;
}

static struct saved_file_writer *add_file(const struct table_snapshot *snapshot,
                                          struct saved_part *part)
{
    struct saved_file *file = &part->files[part->file_count];
    file->name = saved_file_name(snapshot->arena, snapshot->dir, part);
    return saved_file_writer_new(snapshot->checkpoint, file);
}

static bool add_bytes(const struct table_snapshot *snapshot, struct saved_file_writer *writer,
                      const void *bytes, size_t length, struct error *error)
{
    if (snapshot->on_progress)
        snapshot->on_progress(snapshot->context);
    return saved_file_writer_add(writer, bytes, length, error);
}

static bool finish_file(struct saved_file_writer *writer, struct saved_part *part, bool ok,
                        struct error *error)
{
    ok = saved_file_writer_finish(writer, ok, error);
    part->file_count += part->files[part->file_count].bytes > 0;
    return ok;
}

static bool write_rows(const struct table_snapshot *snapshot, struct sparse_table *sparse,
                       struct saved_part *part, bool *is_incremental, struct error *error)
{
    pthread_mutex_lock(snapshot->lock);
    struct snapshot_cursor cursor = {
        .snapshot = snapshot, .sparse = sparse, .end = sparse->rows.count};
    part->epoch = sparse_table_begin_epoch(sparse);
    part->incarnation = sparse->incarnation;
    pthread_mutex_unlock(snapshot->lock);

    const struct saved_part *base = *is_incremental ? find_base(snapshot, part) : NULL;
    *is_incremental = base != NULL;
    for (part->file_count = 0; base && part->file_count < base->file_count; part->file_count++)
        part->files[part->file_count] = base->files[part->file_count];
    cursor.first_epoch = base ? (uint32_t)base->epoch + 1 : 0;

    char *bytes = xcalloc(FILE_CHUNK + record_max_size(sparse->config), 1);
    struct saved_file_writer *writer = add_file(snapshot, part);
    bool ok = true;
    while (ok && cursor.next < cursor.end)
        ok = add_bytes(snapshot, writer, bytes, copy_rows(&cursor, bytes), error);
    free(bytes);
    part->rows = cursor.rows;
    return finish_file(writer, part, ok, error);
}

bool snapshot_rows(const struct table_snapshot *snapshot, struct sparse_table *sparse,
                   struct saved_part *part, struct error *error)
{
    bool is_incremental = true;
    if (!write_rows(snapshot, sparse, part, &is_incremental, error))
        return false;
    /* A row that was evicted meanwhile would survive in the base, so that takes a full save. */
    pthread_mutex_lock(snapshot->lock);
    bool is_stale = is_incremental && sparse->incarnation != part->incarnation;
    pthread_mutex_unlock(snapshot->lock);
    if (is_stale)
        return write_rows(snapshot, sparse, part, &(bool){false}, error);
    return true;
}

bool snapshot_elements(const struct table_snapshot *snapshot, const struct dense_table *dense,
                       struct saved_part *part, struct error *error)
{
    pthread_mutex_lock(snapshot->lock);
    part->size = dense->has_values ? dense->size : 0;
    part->progress = dense->progress;
    pthread_mutex_unlock(snapshot->lock);
    if (part->size == 0)
        return true;
    part->rows = dense->span.count;
    size_t floats = dense_record_floats(dense->config);
    float *records = xcalloc(DENSE_CHUNK * floats, sizeof *records);
    struct saved_file_writer *writer = add_file(snapshot, part);
    bool ok = true;
    for (size_t offset = 0; ok && offset < part->rows; offset += DENSE_CHUNK) {
        size_t count = dense_chunk_length(part->rows, offset);
        pthread_mutex_lock(snapshot->lock);
        for (size_t i = 0; i < count; i++)
            dense_pack(dense, offset + i, records + i * floats);
        pthread_mutex_unlock(snapshot->lock);
        ok = add_bytes(snapshot, writer, records, count * floats * sizeof *records, error);
    }
    free(records);
    return finish_file(writer, part, ok, error);
}

/* Returns false when `index` is past the last row to update. */
static bool apply_mode_to_row(const struct table_snapshot *snapshot,
                              const struct sparse_table *sparse, size_t index)
{
    bool ages = snapshot->mode == SAVE_END_OF_DAY;
    if (index >=
        (ages ? sparse->rows.count : snapshot->deltas->length / sizeof(struct saved_delta)))
        return false;
    const struct saved_delta *delta =
        ages ? NULL : (const struct saved_delta *)snapshot->deltas->data + index;
    uint32_t number = delta ? hash_table_find(&sparse->rows, delta->key) : (uint32_t)index;
    if (number == NO_ROW)
        return true;
    struct sparse_row *row = hash_table_row(&sparse->rows, number);
    struct ctr_row *counters = ctr_counters(row);
    if (!delta)
        counters->unseen_days++;
    else if (counters->delta_score > delta->score)
        counters->delta_score -= delta->score;
    else /* it has less if it was evicted meanwhile, and has come back */
        counters->delta_score = 0;
    sparse_table_mark_written(sparse, row);
    return true;
}

void snapshot_apply_mode(const struct table_snapshot *snapshot, struct sparse_table *sparse)
{
    size_t index = 0;
    for (bool has_more = true; has_more; sched_yield()) {
        pthread_mutex_lock(snapshot->lock);
        for (int i = 0; has_more && i < ROWS_PER_LOCK; i++)
            has_more = apply_mode_to_row(snapshot, sparse, index++);
        pthread_mutex_unlock(snapshot->lock);
    }
}

/* ---- Restoring ---- */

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
