/* The restart policy: whether a job starts again after a failure, with exponential back-off in a
 * crash loop. It does no I/O. */
#pragma once

#include "base/clock.h"
#include "job/outcome.h"

#include <stdbool.h>

#define MAX_RESTARTS 1000000000
#define MAX_EXIT_STATUS 255

struct restart_config {
    int max_restarts;
    millis window; /* a restart stops counting after this long, or never if it is 0 */
    millis backoff;
    millis steady_after;        /* an attempt that lasted this long was no part of a crash loop */
    const char *fatal_statuses; /* a list such as "2,64-78", or NULL */
    int rerun_status;   /* with which a worker asks for a restart that is not counted, or 0 */
    int failure_status; /* of a failed job, or 0 for that of its cause */
};

struct restart_count {
    int restarts;
    int crashes_in_a_row;
};

struct failed_attempt {
    int status;
    millis duration;
    bool trained; /* the trainers had finished, so a restart would only do their work again */
};

struct restart_decision {
    enum outcome outcome; /* OUTCOME_OPEN for a restart */
    int status;
    millis delay;
    bool is_rerun;
};

/* Counts the restart, if it decides on one. */
struct restart_decision restart_decide(struct restart_count *count,
                                       const struct restart_config *config,
                                       struct failed_attempt attempt);
