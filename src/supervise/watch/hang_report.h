/* Making the account of a hang from all nodes' stacks. */
#pragma once

#include "job/failure.h"
#include "job/generation.h"
#include "job/hang_clock.h"
#include "supervise/supervisor_state.h"

struct hang {
    const struct supervisor_state *supervisor;
    const struct generation *generation;
    const struct hang_clock *clock;
    const json_t *stacks;   /* an inquirer's result */
    const json_t *sections; /* the open ones, as progress_describe() lists them */
    const json_t *limiting; /* the one whose time-out applies, or NULL */
};

/* Shows and saves the stacks, and describes the hang. False if no worker is running. */
bool hang_report(const struct hang *hang, struct arena *arena, struct failure *failure);

/* Shows their summary, saves them, and records a "hang_warning" event. */
void hang_warn(const struct hang *hang);

/* Whether the main thread of any rank in an inquirer's result is in an import. */
bool hang_has_importing_rank(const json_t *stacks);
