/* A checkpoint directory of the training state: which job may use it, and which saves it has. */
#pragma once

#include "state/holding.h"

struct directory_lock {
    int fd;
    /* Two nodes find the same only if they share the directory. */
    uint64_t identity;
};

/* Makes the directory, and takes a lock that all processes of one job can share. The lock belongs
 * to the calling thread's table of descriptors, so a forked child does not keep it. */
bool directory_lock(struct directory_lock *lock, const char *dir, uint64_t job, millis timeout,
                    bool may_log, struct error *error);

struct directory_saves {
    struct holdings saves; /* those to restore from, the newest first */
    int64_t last_run;      /* of any save */
    const char *set_aside; /* the manifest of a newer step that kept failing, or NULL */
    int64_t set_aside_step;
    const char *damage; /* of a manifest, or NULL */
};

bool directory_list(struct directory_saves *list, struct arena *arena, const char *dir,
                    struct error *error);
bool directory_find(struct manifest *manifest, struct arena *arena, const char *dir,
                    struct snapshot_id id, struct error *error);
