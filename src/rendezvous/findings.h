/* Making one account of a failure from those of several nodes. docs/events.md has the fields. */
#pragma once

#include "rendezvous/message.h"

#include <jansson.h>

/* Beside an event's fields, a node's findings may have "leaver": the first of its trainers that
 * exited with 0; "evidence" about its cause; and "candidates", as suspects.h describes them.
 * `best` is the testimony that names the cause. Returns NULL if that has none. */
json_t *findings_merge(const struct node_report *testimonies, int count, int best);

/* Ages travel, since the nodes' clocks differ. */
void findings_set_evidence(json_t *findings, const struct evidence *evidence, millis now);
/* On the coordinator's clock. It leaves `order` at 0. */
struct evidence findings_evidence(const struct node_report *node_report);

/* Whether the cause had raised an exception, and was still running. */
bool findings_name_lingering_rank(const struct node_report *node_report);

/* Adds to an event's "errors", which has one entry for each text. `exception` may be NULL. */
void findings_add_error(json_t *errors, const char *ranks, const char *exception);

/* A server that a node started again alone has used up a restart too. */
int findings_add_revivals(const struct node_report *testimonies, int count, int restarts);
