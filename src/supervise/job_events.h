/* What the supervisor records of a job as it goes: entries in the event log, and messages on the
 * console. */
#pragma once

#include "supervise/failure/collect.h"
#include "supervise/runner_fsm.h"

void job_events_job_started(const struct supervisor_state *supervisor);
void job_events_generation_started(const struct supervisor_state *supervisor,
                                   const struct generation *generation);
void job_events_attempt_started(struct attempt *attempt);

/* Whatever a message from the coordinator means for the user, such as a failure's report. */
void job_events_record_message(const struct supervisor_state *supervisor,
                               const struct message *message,
                               const struct error_source *error_source);

void job_events_workers_signalled(const struct attempt *attempt, int signal);
/* Says what the state is waiting for, and for how long. */
void job_events_waiting(struct attempt *attempt, const struct runner_fsm *fsm,
                        millis lease_kills_at, bool may_be_stuck);

/* Call it before the attempt is closed. */
void job_events_attempt_ended(const struct attempt *attempt,
                              const struct worker_activity *activity);
/* `error` is this node's own, and may be empty. `own_signal` is the one that it received, or 0.
 * Returns the event's fields, for the caller to free. */
json_t *job_events_job_ended(const struct supervisor_state *supervisor, const struct message *end,
                             const struct error *error, int own_signal);
