/* Delivers the stop signal to an attempt's workers. The runner's state machine says when.
 *
 * - The signal goes to every process of a worker's session, except its data loaders.
 * - A worker that is writing a checkpoint gets its signal once it has finished. The grace time runs
 *   meanwhile, so SIGKILL comes no later than it would have.
 * - After a crash, a worker that is stuck is killed early. Python runs a handler only when the call
 *   that it is in returns, and a collective with a dead peer may never return. A worker that moves,
 *   computes or writes keeps its grace time, since it may be saving. */
#pragma once

#include "supervise/attempt.h"
#include "supervise/runner_fsm.h"

struct shutdown {
    struct attempt *attempt;
    const struct runner_attempt_state *state; /* has the signal, and how patient to be */
    struct stopping_worker *workers;          /* by local rank; NULL until the first signal */
    struct timer *timer;                      /* for the next poll of the workers */
    struct background_read *poll;             /* the one that is under way, or NULL */
    millis polled_at;
};

void shutdown_init(struct shutdown *shutdown, struct attempt *attempt,
                   const struct runner_attempt_state *state);
void shutdown_close(struct shutdown *shutdown);

/* Sends the state's signal, which may differ from an earlier one, and wakes suspended workers. */
void shutdown_signal(struct shutdown *shutdown);
/* Sends SIGKILL to the workers' process groups, and stops polling them. */
void shutdown_kill(struct shutdown *shutdown);
/* Call it before the attempt is closed. */
void shutdown_reset(struct shutdown *shutdown);

/* Whether some worker's signal waits for its save. */
bool shutdown_is_deferring(const struct shutdown *shutdown);
/* Whether some process may yet be killed as stuck. */
bool shutdown_is_watching(const struct shutdown *shutdown);

/* What is left once no worker runs. Signals the data loaders that have lost their parent. */
enum leftovers shutdown_check_leftovers(struct shutdown *shutdown);
