/* Where the workers' logs are, according to their launchers' events.
 *
 * Paddle's log files are appended to, or emptied, by later generations and by later jobs in the
 * same directory, and each records only the offset at which it began. So a log ends where the next
 * one in its file begins. */
#pragma once

#include "cli/watch/launchers.h"
#include "observe/log_segments.h"

struct recorded_log {
    const struct launcher *launcher;
    int generation, rank, channel;
    const char *name;       /* such as "server 0"; NULL for a trainer */
    struct log_range range; /* with the path that the file has now, or "" if there was none */
    double time;            /* when it began */
    bool is_lost;           /* the file cannot be read, or a later job has emptied it */
    bool had_output;        /* its node is known to have had some */
    bool is_this_job;
};

struct recorded_logs {
    struct recorded_log *items;
    int count;
    const char *error; /* why some launcher's events could not be read, or NULL */
};

/* Of a job's launchers. Nothing from the network is taken as a path. */
struct recorded_logs recorded_logs_find(struct arena *arena, const struct launchers *launchers);
