/* Writing one shard's part of a table while it is in use. Rows are copied a few at a time, each as
 * it is just then, so a save holds up nobody and needs no second table. */
#pragma once

#include "base/buffer.h"
#include "ps/checkpoint/manifest.h"

#include <pthread.h>

enum {
    /* In one hold of a shard's lock, of which a request may have to wait out the whole. */
    ROWS_IN_A_TURN = 4096
};

struct snapshot {
    const char *checkpoint;
    const char *dir; /* of this save, within that */
    enum save_mode mode;
    pthread_mutex_t *lock;             /* of the shard */
    const struct saved_table *earlier; /* to add to if that can be done, or NULL */
    struct arena *arena;
    struct buffer *deltas; /* gets what snapshot_settle() needs */
    /* Optional. It is called whenever more has been written. */
    void (*on_progress)(void *context);
    void *context;
};

/* `part` has its table and its share, and gets the rest. Meanwhile rows may be evicted, and not
 * otherwise removed. */
bool snapshot_rows(const struct snapshot *snapshot, struct shard *shard, struct saved_part *part,
                   struct error *error);
bool snapshot_elements(const struct snapshot *snapshot, const struct dense_part *dense,
                       struct saved_part *part, struct error *error);

/* What the mode does to a CTR table, once the whole save has succeeded. */
void snapshot_settle(const struct snapshot *snapshot, struct shard *shard);

const char *saved_file_name(struct arena *arena, const char *dir, const struct saved_part *part);
