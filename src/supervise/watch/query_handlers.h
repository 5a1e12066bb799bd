/* This node's answer to each kind of query. */
#pragma once

#include "supervise/watch/query_client.h"

/* A query_handler, whose context is the runner. */
void query_handle(void *context, enum query_kind kind, const json_t *params, json_callback *reply,
                  void *reply_context);
