/* The directories that a job writes to. */
#pragma once

#include "base/error.h"
#include "job/spec.h"

struct job_dirs {
    const char *logs;  /* the user's log directory or this launcher's part of it; NULL for none */
    const char *own;   /* for Longboat's own files */
    const char *state; /* the directory that holds or names `own`, if old jobs are pruned from it */
    bool has_temp;
    int temp_lock;
    int logs_lock;
    int own_lock;
};

/* The user's state directory, or NULL if there is no home for one. */
const char *dirs_state(struct arena *arena);

/* Where the directories would be, without touching anything. */
struct job_dirs dirs_preview(const struct job_spec *spec);

/* Creates and claims them. A full disk is only a warning, since training can go on without logs. */
bool dirs_open(struct job_dirs *dirs, const struct job_spec *spec, struct error *error);

/* If `own` is not in the state directory, leaves a file there by which the job can be found. It has
 * that path, a zero byte, and the path of the temporary directory. */
void dirs_register(struct job_dirs *dirs, const struct job_spec *spec);
/* Removes the oldest finished jobs from the state directory, once there are too many. */
void dirs_prune(const char *state);

/* Gives up the claims, and removes the job's temporary directory. */
void dirs_close(struct job_dirs *dirs, const struct job_spec *spec);
