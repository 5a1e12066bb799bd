/* This node's part in queries, which are scatter and gather through the coordinator: it sends a
 * query to all nodes and collects their answers, and it answers the queries of others. */
#pragma once

#include "base/loop.h"
#include "job/query.h"
#include "rendezvous/member.h"

#include <jansson.h>

/* It is called once, perhaps at once, and takes over the JSON. */
typedef void json_callback(void *context, json_t *json);
typedef void query_handler(void *context, enum query_kind kind, const json_t *params,
                           json_callback *reply, void *reply_context);

struct query_client;

struct query_client *query_client_new(uv_loop_t *loop, struct member *member,
                                      query_handler *handler, void *context);
/* Requests that are still pending are never called back. */
void query_client_free(struct query_client *client);

/* The result is {"answers": [...], "missing": [...]}, or {"error": text}. With `local_only`, or
 * with no coordinator to go through, only this node answers. */
void query_client_send(struct query_client *client, enum query_kind kind, const json_t *params,
                       bool local_only, json_callback *done, void *context);
/* The result has an "error" unless the coordinator has accepted it. */
void query_client_send_action(struct query_client *client, enum control_action action,
                              json_callback *done, void *context);

/* For MESSAGE_QUERY, MESSAGE_QUERY_REPLY and MESSAGE_DONE. */
void query_client_receive(struct query_client *client, const struct message *message);
