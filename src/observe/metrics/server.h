/* Serves a node's metrics to Prometheus from the supervisor's loop. docs/metrics.md lists them. */
#pragma once

#include "base/error.h"

#include <jansson.h>
#include <uv.h>

struct metrics_server;

/* "[HOST:]PORT": on loopback unless a host is given, and on a free port for 0. */
bool metrics_endpoint_is_valid(const char *place);

/* Says where it listens. `status` returns a new reference to this node's QUERY_STATUS answer, and
 * is never called from within this function. */
struct metrics_server *metrics_open(uv_loop_t *loop, const char *place,
                                    json_t *(*status)(void *context), void *context,
                                    struct error *error);

/* For each of this launcher's events, as a line of events.jsonl. */
void metrics_on_event(void *server, const char *line, size_t length);

/* Takes NULL too. */
void metrics_close(struct metrics_server *server);
