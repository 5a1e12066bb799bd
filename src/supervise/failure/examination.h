/* Fills in a worker's struct worker_end with its error and the time that this began: from its
 * output, its error file and what was read of its main thread. */
#pragma once

#include "supervise/attempt.h"

/* For one that has failed. */
void examine_exited(struct attempt *attempt, int local_rank);

/* Notes which running workers have raised an exception. Call it before they are signalled. */
void examine_running(struct attempt *attempt);
