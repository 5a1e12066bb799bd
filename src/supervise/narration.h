/* What the supervisor tells of a job as it goes: its events, and messages on the console. */
#pragma once

#include "supervise/attempt.h"

void narrate_job_start(const struct attempt_context *context, pid_t launcher);

/* Call it before the lifecycle hears of the signal. */
void narrate_signal_received(const struct attempt_context *context,
                             const struct lifecycle *lifecycle, int signal);

void narrate_signal_sent(const struct attempt *attempt, int signal);
void narrate_wait(struct attempt *attempt, const struct lifecycle *lifecycle);
void narrate_kill(struct attempt *attempt, const struct lifecycle *lifecycle);

/* The attempt's failure and what follows from it, or NULL if there is none to report. */
json_t *narrate_findings(struct attempt *attempt, const struct verdict *verdict,
                         const struct lifecycle *lifecycle);

/* Records those findings and shows the report. Call it after the attempt's last output. */
void narrate_failure(const struct attempt_context *context, json_t *findings);

void narrate_job_end(const struct attempt_context *context, const struct lifecycle *lifecycle,
                     const struct error *error);
