/* What the supervisor tells of a job as it goes: its events, and messages on the console. */
#pragma once

#include "supervise/failure/collect.h"

void narrate_job_start(const struct supervisor_state *context);
void narrate_generation(const struct supervisor_state *context,
                        const struct generation *generation);

void narrate_attempt_start(struct attempt *attempt);
void narrate_attempt_end(const struct attempt *attempt, const struct worker_activity *signs);

/* These pass over a text that is NULL or empty. */
void narrate_notice(const struct supervisor_state *context, const struct message *notice);
void narrate_change(const struct supervisor_state *context, const char *text);
void narrate_stop(const struct supervisor_state *context, const struct message *stop);
void narrate_setting_aside(const struct supervisor_state *context, const char *why);

/* Call it before the lifecycle hears of the signal. */
void narrate_signal_received(const struct supervisor_state *context,
                             const struct lifecycle *lifecycle, int signal, bool is_first);
void narrate_signal_sent(const struct attempt *attempt, int signal);
void narrate_wait(struct attempt *attempt, const struct lifecycle *lifecycle, millis lease_kills_at,
                  bool may_be_stuck);
void narrate_kill(struct attempt *attempt);

/* Records the failure in a RESTART or END, if it has one, and shows its report. */
void narrate_decision(const struct supervisor_state *context, const struct message *message,
                      const struct error_source *error_source);

/* `error` is this node's own, if it has a status. */
void narrate_job_end(const struct supervisor_state *context, const struct message *end,
                     const struct error *error, int own_signal);
