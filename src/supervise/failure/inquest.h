/* Gathering the evidence about an attempt's failure, and writing it up as an event. */
#pragma once

#include "supervise/attempt.h"

#include <jansson.h>

/* Reads the last output and the error file of a worker that has failed. */
void inquest_examine(struct attempt *attempt, int local_rank);

/* Notes which running workers have just raised an exception. Call it before they are signalled. */
void inquest_examine_running(struct attempt *attempt);

/* The fields of an "attempt_failed" event. Saves the cause's last output if it has no log. */
json_t *inquest_findings(struct attempt *attempt, const struct verdict *verdict);
