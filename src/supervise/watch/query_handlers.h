/* This node's answer to each kind of query. */
#pragma once

#include "observe/node_status.h"
#include "supervise/watch/query_client.h"

/* A query_handler, whose context is the runner. */
void query_handle(void *context, enum query_kind kind, const json_t *params, json_callback *reply,
                  void *reply_context);

/* For QUERY_STATUS and for metrics. The result points into the runner too, so use it at once. */
struct node_status node_status_collect(void *context, struct arena *arena);
