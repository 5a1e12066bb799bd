/* The training state in a job's history: which steps each generation made, and which of those were
 * lost. It is a part of history_build(). */
#pragma once

#include "observe/history.h"

/* Sets each generation's `state`, and the history's `state` and `lost_steps`. It needs the
 * generations in order, and the job's outcome. */
void state_history_build(struct arena *arena, struct job_history *history);
