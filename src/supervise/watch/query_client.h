/* This node's part in inquiries: asking all nodes through the coordinator, and answering them. */
#pragma once

#include "base/loop.h"
#include "job/query.h"
#include "rendezvous/member.h"

#include <jansson.h>

/* A taker is called once, perhaps at once, and takes over the JSON. */
typedef void json_callback(void *context, json_t *json);
typedef void answerer(void *context, enum query_kind topic, const json_t *question,
                      json_callback *reply, void *reply_context);

struct query_client;

struct query_client *query_client_new(uv_loop_t *loop, struct member *member, answerer *answer,
                                      void *context);
/* What is still open is never called back. */
void query_client_free(struct query_client *query_client);

/* The result is {"answers": [...], "missing": [...]}, or {"error": text}. With no coordinator to go
 * through, or if it is to be `alone`, only this node answers. */
void query_client_send(struct query_client *query_client, enum query_kind topic,
                       const json_t *question, bool alone, json_callback *done, void *context);
/* False, with no call back, if there is no coordinator. */
bool query_client_send_action(struct query_client *query_client, enum control_action order,
                              json_callback *done, void *context);

/* For ASK, ANSWER and DONE. */
void query_client_receive(struct query_client *query_client, const struct message *message);
