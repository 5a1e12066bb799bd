/* One save to a checkpoint's directory, as a transaction. The save writes its files into a
 * subdirectory of its own and syncs them. It commits by renaming its manifest over manifest.json,
 * so a crash leaves either the old checkpoint or the new. Files that no manifest names are then
 * garbage-collected. */
#pragma once

#include "ps/checkpoint/manifest.h"
#include "ps/wire/long_wait.h"

struct save_txn {
    struct arena arena;
    const char *path;
    int lock;
    struct manifest earlier; /* with no tables if there is none that can be read */
    bool is_unreadable;
    int number;
    const char *dir; /* this save's subdirectory */
    int kept_count;  /* of earlier manifests, when it was opened */
    bool is_committed;

    /* The caller may set these before the commit. */
    bool keeps_last;   /* the save is kept beside manifest.json, and does not replace it */
    const int *pinned; /* the numbers of saves that are not to be deleted */
    int pinned_count;
};

/* Locks the directory, after any other process's save. Call save_txn_close() even if this
 * fails. */
bool save_txn_begin(struct save_txn *txn, const char *path, millis timeout, struct error *error);

/* Numbers and commits the manifest, and deletes all saves of its kind but the last `keep`. With 0,
 * as many stay as there were. Automatic saves are one kind, and all others another. */
bool save_txn_commit(struct save_txn *txn, struct manifest *manifest, int keep,
                     struct error *error);

/* Rolls back a save that was not committed, and unlocks the directory. */
void save_txn_close(struct save_txn *txn);

/* The paths of the earlier manifests that a checkpoint keeps, the oldest first. */
bool checkpoint_list_kept(struct strlist *kept, struct arena *arena, const char *path,
                          struct error *error);
const char *checkpoint_kept_path(struct arena *arena, const char *path, int number);

/* While a reader holds this shared lock, saves continue but delete no file. It does nothing where
 * directories cannot be locked. `path` is as for manifest_read(). */
int checkpoint_pin(const char *path);
void checkpoint_unpin(int pin);
