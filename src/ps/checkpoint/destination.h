/* A checkpoint's directory while it is saved to. Each save writes into a directory of its own
 * within it, and counts once its manifest has been renamed over the last. */
#pragma once

#include "ps/checkpoint/manifest.h"
#include "ps/wire/waiting.h"

struct destination {
    struct arena arena;
    const char *path;
    int lock;
    struct manifest earlier; /* with no tables if there is none that can be read */
    bool is_unreadable;
    int number;
    const char *dir; /* this save's */
    int kept_count;  /* of earlier manifests, when it was opened */
    bool is_committed;

    /* The caller may set these before the commit. */
    bool spares_last;  /* the save is kept beside manifest.json, and does not replace it */
    const int *pinned; /* the numbers of saves that are not to be deleted */
    int pinned_count;
};

/* Waits for any other process's save to it. Close it even if this fails. */
bool destination_open(struct destination *destination, const char *path, millis patience,
                      struct error *error);

/* Gives the manifest its number, and deletes all saves of its kind but the last `keep`. With 0, as
 * many stay as there were. The servers' own saves are one kind, and all others another. */
bool destination_commit(struct destination *destination, struct manifest *manifest, int keep,
                        struct error *error);

/* Takes away a save that was not committed. */
void destination_close(struct destination *destination);

/* The paths of the earlier manifests that a checkpoint keeps, the oldest first. */
bool destination_list_kept(struct strlist *kept, struct arena *arena, const char *path,
                           struct error *error);
const char *destination_kept_path(struct arena *arena, const char *path, int number);

/* While a reader holds a pin, saves go on and delete no file. It does nothing where directories
 * cannot be locked. `path` is as for manifest_read(). */
int checkpoint_pin(const char *path);
void checkpoint_unpin(int pin);
