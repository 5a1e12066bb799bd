/* Saves and restores one partition of a table.
 *
 * A save is a fuzzy snapshot. Rows are copied a few at a time under the shard's lock and written
 * outside it, so a save blocks no client for long and needs no second copy. Each row is consistent,
 * and has every update from before the save began. */
#pragma once

#include "base/buffer.h"
#include "ps/checkpoint/manifest.h"

#include <pthread.h>

enum {
    /* Rows to process in one hold of a shard's lock, which a request may have to wait for. */
    ROWS_PER_LOCK = 4096
};

struct table_snapshot {
    const char *checkpoint;
    const char *dir; /* of this save, within that */
    enum save_mode mode;
    pthread_mutex_t *lock;             /* of the shard */
    const struct saved_table *earlier; /* the base for an incremental save, or NULL */
    struct arena *arena;
    struct buffer *deltas; /* collects what snapshot_apply_mode() needs */
    /* Optional. It is called whenever more has been written. */
    void (*on_progress)(void *context);
    void *context;
};

/* `part` has its table and its partition, and gets the rest. Meanwhile rows may be evicted, but not
 * otherwise removed. */
bool snapshot_rows(const struct table_snapshot *snapshot, struct sparse_table *sparse,
                   struct saved_part *part, struct error *error);
bool snapshot_elements(const struct table_snapshot *snapshot, const struct dense_table *dense,
                       struct saved_part *part, struct error *error);

/* Applies the save mode's side effects to a CTR table, once the whole save has committed: it ages
 * the rows, or lowers their delta scores. */
void snapshot_apply_mode(const struct table_snapshot *snapshot, struct sparse_table *sparse);

const char *saved_file_name(struct arena *arena, const char *dir, const struct saved_part *part);

/* ---- Restoring ----
 *
 * These load one partition of a saved table, however the table was partitioned when it was saved.
 * After a failure, the table that was loaded into must be discarded. */

/* NULL, with the reason, unless the checkpoint has a table whose rows can be this one's. */
const struct saved_table *restore_find(const struct manifest *manifest,
                                       const struct table_config *table, struct error *error);

/* Saved rows replace any that the table has. */
bool restore_rows(const struct manifest *manifest, const struct saved_table *saved,
                  struct partition partition, struct sparse_table *sparse, struct error *error);

/* Initialises `dense`, unless the saved table had no values. */
bool restore_elements(const struct manifest *manifest, const struct saved_table *saved,
                      const struct table_config *table, struct partition partition,
                      struct dense_table *dense, struct error *error);
