/* What this node answers on each topic. docs/protocol.md has the fields. */
#pragma once

#include "supervise/watch/query_client.h"

/* An `answerer`, whose context is the runner. */
void query_handle(void *context, enum query_kind topic, const json_t *question,
                  json_callback *reply, void *reply_context);

/* The answer on QUERY_STATUS, for the runner. */
json_t *query_status(void *context);
