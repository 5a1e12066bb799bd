/* Reading the stacks of this node's workers. Threads do it, since a worker that is stuck in the
 * kernel can block whoever reads its memory. */
#pragma once

#include "supervise/attempt.h"
#include "supervise/watch/query_client.h"

/* Replies within a few seconds, with what it has by then. The attempt may end meanwhile. */
void stack_reading_start(const struct attempt *attempt, json_callback *reply, void *context);

/* These two give an array of what stacks_dump_main_thread() says, by local rank. */

/* With one thread. False, with no reply, while too many earlier ones are blocked. */
bool stack_reading_start_main(const struct attempt *attempt, json_callback *reply, void *context);
/* For a failure's evidence: waits, but for no longer than `patience`. */
json_t *stack_reading_await_main(const struct attempt *attempt, millis patience);
