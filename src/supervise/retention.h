/* Bounds the files of a job that keeps restarting: only those of this launcher's first attempt and
 * of its latest KEPT_ATTEMPTS are kept, and the log index bounds their rotating logs. */
#pragma once

#include "job/plan.h"
#include "supervise/supervisor_state.h"

/* The attempts' numbers, which may have gaps and may repeat. A zeroed one has none. */
struct retention {
    int first;
    int latest[KEPT_ATTEMPTS]; /* a ring */
    int64_t count;
};

/* Call it for each attempt, once its workers have started. */
void retention_prune(struct retention *retention, const struct supervisor_state *supervisor,
                     const struct plan *plan);
