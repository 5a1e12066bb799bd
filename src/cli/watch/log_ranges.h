/* Which bytes of a log file are one worker's. Paddle's logs are appended to, or emptied, by later
 * generations and by later jobs in the same directory, and each records only where it began. */
#pragma once

#include "cli/watch/jobs.h"

struct log_use {
    const char *launcher;
    int attempt, rank, channel;
    const char *name; /* such as "server 0"; NULL for a trainer */
    const char *path; /* where the file is now; NULL if that output had none */
    double time;
    int64_t start, end;
    bool is_lost; /* the file is gone, or a later job has emptied it */
    bool wrote;   /* its node is known to have had some output */
    bool is_this_jobs;
};

struct log_uses {
    struct log_use *items;
    size_t count, capacity;
    const char *trouble; /* why some launcher's events could not be read, or NULL */
};

/* Of the job's launchers whose files are at hand. Nothing from the network is taken as a path.
 * The caller frees `items`. */
struct log_uses log_uses_find(struct arena *arena, const struct job *job);
