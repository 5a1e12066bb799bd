/* What the supervisor records of a job as it goes: entries in the event log, and messages on the
 * console. */
#pragma once

#include "supervise/failure/collect.h"
#include "supervise/runner_fsm.h"

void job_events_job_started(const struct supervisor_state *supervisor);
void job_events_generation_started(const struct supervisor_state *supervisor,
                                   const struct generation *generation);
void job_events_attempt_started(struct attempt *attempt);

/* From the coordinator's messages. A blank text is left out. */
void job_events_notice(const struct supervisor_state *supervisor, const struct message *notice);
void job_events_membership_changed(const struct supervisor_state *supervisor, const char *text);
void job_events_stop_requested(const struct supervisor_state *supervisor,
                               const struct message *stop);
void job_events_node_quarantined(const struct supervisor_state *supervisor, const char *why);

void job_events_signal_received(const struct supervisor_state *supervisor, int signal);
void job_events_grace_time(const struct supervisor_state *supervisor, int signal);
void job_events_workers_signalled(const struct attempt *attempt, int signal);
/* Says what the state is waiting for, and for how long. */
void job_events_waiting(struct attempt *attempt, const struct runner_fsm *fsm,
                        millis lease_kills_at, bool may_be_stuck);
void job_events_killing(struct attempt *attempt);

void job_events_attempt_ended(const struct attempt *attempt,
                              const struct worker_activity *activity);
/* Records the failure that a RESTART or END message carries, if any, and shows its report. */
void job_events_attempt_failed(const struct supervisor_state *supervisor,
                               const struct message *message,
                               const struct error_source *error_source);
/* `error` is this node's own, and may be empty. `own_signal` is the one that it received, or 0. */
void job_events_job_ended(const struct supervisor_state *supervisor, const struct message *end,
                          const struct error *error, int own_signal);
