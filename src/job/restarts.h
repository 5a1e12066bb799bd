/* The restart policy: whether a job starts again after a failure, with exponential back-off in a
 * crash loop. It does no I/O. */
#pragma once

#include "base/alloc.h"
#include "base/clock.h"
#include "job/outcome.h"

#include <stdbool.h>

#define MAX_RESTARTS 1000000000
#define MAX_EXIT_STATUS 255
#define MAX_RESTART_GROUPS 16

struct restart_config {
    int max_restarts;
    millis window; /* a restart stops counting after this long, or never if it is 0 */
    bool always;   /* even if all ranks repeat an error before any progress */
    millis backoff;
    millis steady_after;        /* an attempt that lasted this long was no part of a crash loop */
    const char *fatal_statuses; /* a list such as "2,64-78", or NULL */
    int rerun_status;   /* with which a worker asks for a restart that is not counted, or 0 */
    int failure_status; /* of a failed job, or 0 for that of its cause */
};

/* The restarts within the window, oldest first. When there are too many to keep apart, some are
 * grouped with later ones, so they may count for longer, and never for less. */
struct recent_restarts {
    struct restart_group {
        int restarts;
        millis until; /* they count */
    } groups[MAX_RESTART_GROUPS];
    int count;
};

void recent_restarts_add(struct recent_restarts *recent, struct restart_group added, millis now);
int recent_restarts_count(const struct recent_restarts *recent, millis now);
/* For another node, whose clock differs: the times become relative to `now`, and back. */
struct recent_restarts recent_restarts_export(const struct recent_restarts *recent, millis now);
void recent_restarts_import(struct recent_restarts *recent, const struct recent_restarts *exported,
                            millis now);

struct restart_count {
    int restarts; /* ever */
    struct recent_restarts recent;
    int crashes_in_a_row;
};

/* How many of `max_restarts` are used up. */
int restarts_used(const struct restart_count *count, const struct restart_config *config,
                  millis now);

/* To follow a number of restarts in a message: such as " within 90 min", or "" for no window. */
const char *restart_window_text(struct arena *arena, millis window);

struct failed_attempt {
    int status;
    millis duration;
    millis ended_at;
    bool trained;     /* the trainers had finished, so a restart would only do their work again */
    bool is_repeated; /* as job/early_error.h defines it */
};

struct restart_decision {
    enum outcome outcome; /* OUTCOME_OPEN for a restart */
    int status;
    millis delay;
    bool is_rerun;
    bool is_repeated; /* and that alone is why the job ends */
};

/* Counts the restart, if it decides on one. */
struct restart_decision restart_decide(struct restart_count *count,
                                       const struct restart_config *config,
                                       struct failed_attempt attempt);
