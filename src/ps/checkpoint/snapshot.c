#include "ps/checkpoint/snapshot.h"

#include "ps/checkpoint/files.h"
#include "ps/table/record.h"

#include <stdlib.h>

/* Pushes that come during the save add to the score, so it is lowered and not set to 0. */
struct delta {
    packed_key key;
    float score;
};

struct walk {
    const struct snapshot *snapshot;
    struct shard *shard;
    uint32_t next, end;
    uint32_t first_epoch; /* of the rows that are wanted */
    uint64_t rows;        /* that the checkpoint will have */
};

const char *saved_file_name(struct arena *arena, const char *dir, const struct saved_part *part)
{
    return arena_printf(arena, "%s/table-%d.part-%zu-of-%zu", dir, part->table, part->share.index,
                        part->share.of);
}

static void note_delta(const struct snapshot *snapshot, struct record *record)
{
    struct ctr_row *counters = (struct ctr_row *)record->values;
    buffer_append(snapshot->deltas, &(struct delta){record->key, counters->delta_score},
                  sizeof(struct delta));
    if (snapshot->mode == SAVE_BASE)
        counters->delta_score = 0;
}

static size_t copy_rows(struct walk *walk, char *bytes)
{
    const struct snapshot *snapshot = walk->snapshot;
    const struct table_config *table = walk->shard->table;
    bool chooses = table->kind == TABLE_CTR && !save_is_whole(snapshot->mode);
    size_t length = 0;
    pthread_mutex_lock(snapshot->lock);
    for (int i = 0; i < ROWS_IN_A_TURN && walk->next < walk->end && length < FILE_CHUNK; i++) {
        const struct row *row = rows_at(&walk->shard->rows, walk->next++);
        struct record *record = (struct record *)(bytes + length);
        if (chooses && !ctr_is_saved(&table->ctr, row, snapshot->mode))
            continue;
        walk->rows++;
        if (row->written < walk->first_epoch)
            continue;
        length += record_pack(walk->shard, row, record);
        if (chooses)
            note_delta(snapshot, record);
    }
    pthread_mutex_unlock(snapshot->lock);
    return length;
}

/* Once the later files outweigh the first, a whole new one is quicker to load. */
static bool is_worth_adding_to(const char *checkpoint, const struct saved_part *earlier)
{
    uint64_t later_bytes = 0;
    for (int i = 0; i < earlier->file_count; i++) {
        later_bytes += i ? earlier->files[i].bytes : 0;
        if (!saved_file_is_there(checkpoint, &earlier->files[i]))
            return false;
    }
    return earlier->file_count < MAX_LAYERS && later_bytes < earlier->files[0].bytes;
}

static const struct saved_part *find_base(const struct snapshot *snapshot,
                                          const struct saved_part *part)
{
    const struct saved_table *earlier = snapshot->earlier;
    if (!earlier || !save_is_whole(earlier->mode) || !save_is_whole(snapshot->mode))
        return NULL;
    for (int i = 0; i < earlier->part_count; i++)
        if (earlier->parts[i].lineage == part->lineage)
            return is_worth_adding_to(snapshot->checkpoint, &earlier->parts[i]) ? &earlier->parts[i]
                                                                                : NULL;
    return NULL;
}

static struct file_writer *add_file(const struct snapshot *snapshot, struct saved_part *part)
{
    struct saved_file *file = &part->files[part->file_count];
    file->name = saved_file_name(snapshot->arena, snapshot->dir, part);
    return file_writer_new(snapshot->checkpoint, file);
}

static bool add_bytes(const struct snapshot *snapshot, struct file_writer *writer,
                      const void *bytes, size_t length, struct error *error)
{
    if (snapshot->on_progress)
        snapshot->on_progress(snapshot->context);
    return file_writer_add(writer, bytes, length, error);
}

static bool finish_file(struct file_writer *writer, struct saved_part *part, bool ok,
                        struct error *error)
{
    ok = file_writer_finish(writer, ok, error);
    part->file_count += part->files[part->file_count].bytes > 0;
    return ok;
}

static bool write_rows(const struct snapshot *snapshot, struct shard *shard,
                       struct saved_part *part, bool *adds, struct error *error)
{
    pthread_mutex_lock(snapshot->lock);
    struct walk walk = {snapshot, shard, .end = shard->rows.count};
    part->epoch = shard_begin_epoch(shard);
    part->lineage = shard->lineage;
    pthread_mutex_unlock(snapshot->lock);

    const struct saved_part *base = *adds ? find_base(snapshot, part) : NULL;
    *adds = base != NULL;
    for (part->file_count = 0; base && part->file_count < base->file_count; part->file_count++)
        part->files[part->file_count] = base->files[part->file_count];
    walk.first_epoch = base ? (uint32_t)base->epoch + 1 : 0;

    char *bytes = xcalloc(FILE_CHUNK + record_largest_size(shard->table), 1);
    struct file_writer *writer = add_file(snapshot, part);
    bool ok = true;
    while (ok && walk.next < walk.end)
        ok = add_bytes(snapshot, writer, bytes, copy_rows(&walk, bytes), error);
    free(bytes);
    part->rows = walk.rows;
    return finish_file(writer, part, ok, error);
}

bool snapshot_rows(const struct snapshot *snapshot, struct shard *shard, struct saved_part *part,
                   struct error *error)
{
    bool adds = true;
    if (!write_rows(snapshot, shard, part, &adds, error))
        return false;
    /* A row that was evicted meanwhile would live on in the earlier files. */
    pthread_mutex_lock(snapshot->lock);
    bool is_stale = adds && shard->lineage != part->lineage;
    pthread_mutex_unlock(snapshot->lock);
    return !is_stale || write_rows(snapshot, shard, part, &(bool){false}, error);
}

bool snapshot_elements(const struct snapshot *snapshot, const struct dense_part *dense,
                       struct saved_part *part, struct error *error)
{
    pthread_mutex_lock(snapshot->lock);
    part->size = dense->has_values ? dense->size : 0;
    part->progress = dense->progress;
    pthread_mutex_unlock(snapshot->lock);
    if (part->size == 0)
        return true;
    part->rows = dense->span.count;
    size_t floats = dense_record_floats(dense->table);
    float *records = xcalloc(DENSE_PIECE * floats, sizeof *records);
    struct file_writer *writer = add_file(snapshot, part);
    bool ok = true;
    for (size_t offset = 0; ok && offset < part->rows; offset += DENSE_PIECE) {
        size_t count = dense_piece_length(part->rows, offset);
        pthread_mutex_lock(snapshot->lock);
        for (size_t i = 0; i < count; i++)
            dense_pack(dense, offset + i, records + i * floats);
        pthread_mutex_unlock(snapshot->lock);
        ok = add_bytes(snapshot, writer, records, count * floats * sizeof *records, error);
    }
    free(records);
    return finish_file(writer, part, ok, error);
}

/* Returns false when there is no such row to settle. */
static bool settle_one(const struct snapshot *snapshot, const struct shard *shard, size_t place)
{
    bool ages = snapshot->mode == SAVE_END_OF_DAY;
    if (place >= (ages ? shard->rows.count : snapshot->deltas->length / sizeof(struct delta)))
        return false;
    const struct delta *delta = ages ? NULL : (const struct delta *)snapshot->deltas->data + place;
    uint32_t number = delta ? rows_find(&shard->rows, delta->key) : (uint32_t)place;
    if (number == NO_ROW)
        return true;
    struct row *row = rows_at(&shard->rows, number);
    struct ctr_row *counters = ctr_counters(row);
    if (!delta)
        counters->unseen_days++;
    else if (counters->delta_score > delta->score)
        counters->delta_score -= delta->score;
    else /* it has less if it was evicted meanwhile, and has come back */
        counters->delta_score = 0;
    shard_mark_written(shard, row);
    return true;
}

void snapshot_settle(const struct snapshot *snapshot, struct shard *shard)
{
    size_t place = 0;
    for (bool has_more = true; has_more; sched_yield()) {
        pthread_mutex_lock(snapshot->lock);
        for (int i = 0; has_more && i < ROWS_IN_A_TURN; i++)
            has_more = settle_one(snapshot, shard, place++);
        pthread_mutex_unlock(snapshot->lock);
    }
}
