/* Finds the early errors (job/early_error.h) of this node's workers. */
#pragma once

#include "job/early_error.h"
#include "supervise/attempt.h"

/* `has_state`: they have restored or committed a step. A step that they keep failing after is given
 * up for an older one, so a restart may yet cure that. */
struct early_failures early_failures_find(const struct attempt *attempt, bool has_state);

/* Whether the workers that have failed so far have the early error of the last attempt, so that the
 * others are worth waiting for. */
bool early_failures_may_repeat(const struct attempt *attempt, bool has_state);

enum output_progress {
    PROGRESS_NONE,
    PROGRESS_POSSIBLE, /* a progress bar, which may be for the set-up */
    PROGRESS_SHOWN,    /* a step, a loss or a rising count */
};

/* For a script with no heartbeats. */
enum output_progress progress_in_output(const char *output);
