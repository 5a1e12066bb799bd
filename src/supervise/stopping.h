/* Signalling and killing the processes of an attempt. */
#pragma once

#include "supervise/attempt.h"

/* Signals each worker, or the processes behind a wrapper script that handle the signal. The rest
 * of a worker's group would only die of it, and so would a server that does not handle it. */
void stopping_notify(const struct attempt *attempt, int signal);

/* Notes what stopping_request() is to signal. Afterwards, a program that a signal handler starts to
 * save with would be hit too. */
void stopping_survey(struct attempt *attempt);
/* Signals the running workers and their sessions, but for the local ranks in `deferred`, and wakes
 * any that were suspended. */
void stopping_request(struct attempt *attempt, int signal, const struct bitset *deferred);

/* The same two for one worker that was deferred. `tree` is as from attempt_processes(). */
void stopping_survey_again(struct attempt *attempt, int local_rank,
                           const struct process_list *tree);
void stopping_request_one(struct attempt *attempt, int local_rank, int signal);

/* Kills and reaps descendants until none is left or a short time is up. */
void stopping_kill(struct attempt *attempt);

/* What is left, once no worker runs. Data loaders that have lost their parent are signalled. */
enum leftovers stopping_remains(struct attempt *attempt);

/* Names what is still alive, for a message. */
const char *stopping_describe_survivors(struct attempt *attempt);
