/* The directories that a job writes to: the user's log directory, a directory of Longboat's own for
 * each launcher, the state directory in which jobs are found again, and a temporary directory. */
#pragma once

#include "base/error.h"
#include "job/spec.h"

/* With an attempt's number, it names the directory in `own` for that attempt's rotating logs. */
#define OUTPUT_DIR_PREFIX "output."
/* In `own`, if some output could not be written. It is empty, so that a full disk takes it. */
#define OUTPUT_LOST_FILE "output-lost"

enum {
    STATE_DIR_MAX_JOBS = 200,
    STATE_DIR_MAX_OUTPUT_BYTES = 1 << 30, /* of finished jobs */
};

struct job_dirs {
    const char *logs; /* the user's log directory or this launcher's part of it; NULL for none */
    const char *own; /* for Longboat's own files: in `logs`, else `state`, else the temporary one */
    const char *state; /* the state directory, or NULL if this job has no entry in it */
    bool has_temp;
    /* Descriptors that hold locks, or -1. */
    int temp_lock;
    int logs_lock;
    int own_lock;
};

/* The user's state directory, or NULL if there is no home for one. */
const char *dirs_state(struct arena *arena);

/* Where the directories would be, without touching anything. */
struct job_dirs dirs_preview(const struct job_spec *spec);

/* Creates and locks them. A full disk is only a warning, since training can go on without logs. */
bool dirs_open(struct job_dirs *dirs, const struct job_spec *spec, struct error *error);

/* If `own` is not in the state directory, leaves a file there by which the job can be found. It has
 * that path, a zero byte, and the path of the temporary directory. */
void dirs_register(struct job_dirs *dirs, const struct job_spec *spec);

/* Removes a few of the oldest finished jobs from the state directory, if there are too many. */
void dirs_prune(const char *state);
/* Removes the output of the oldest finished jobs from it, until no more than `max_bytes` is left.
 * Their events stay. */
void dirs_trim_output(const char *state, int64_t max_bytes);

/* Releases the locks, and removes the job's temporary directory. */
void dirs_close(struct job_dirs *dirs, const struct job_spec *spec);
