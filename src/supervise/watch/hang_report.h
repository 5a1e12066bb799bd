/* Compares all ranks' stacks after a hang, and turns the result into a failure or a warning. */
#pragma once

#include "job/failure.h"
#include "job/generation.h"
#include "job/hang_clock.h"
#include "supervise/watch/progress.h"

struct hang {
    const struct supervisor_state *supervisor;
    const struct generation *generation;
    const struct hang_clock *clock;
    const json_t *stacks; /* the result of QUERY_STACKS */
    const struct job_progress *progress;
    const struct open_section *limiting; /* the section whose time-out applies, or NULL */
};

/* Shows and saves the stacks, and describes the hang. False if no worker is running. */
bool hang_report(const struct hang *hang, struct arena *arena, struct failure *failure);

/* Shows their summary, saves them, and records a "hang_warning" event. */
void hang_warn(const struct hang *hang);

/* Whether the main thread of any rank in a result of QUERY_STACKS is in an import. */
bool hang_has_importing_rank(const json_t *stacks);
