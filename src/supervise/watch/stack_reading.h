/* Reads the Python stacks of this node's workers, in the background. */
#pragma once

#include "supervise/attempt.h"
#include "supervise/watch/query_client.h"

/* The reply to QUERY_STACKS. It comes within a few seconds, with what has been read by then. The
 * attempt may end meanwhile. */
void stack_reading_start(const struct attempt *attempt, json_callback *reply, void *context);

/* These two read only the main threads, and give an array of their dumps by local rank. */

/* With one thread. False, with no reply, while too many earlier ones are blocked. */
bool stack_reading_start_main(const struct attempt *attempt, json_callback *reply, void *context);
/* For a failure's evidence: blocks, but for no longer than `timeout`. */
json_t *stack_reading_await_main(const struct attempt *attempt, millis timeout);
