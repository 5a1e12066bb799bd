/* Serves a node's metrics to Prometheus, from the supervisor's event loop. Its clients need no
 * token, so their number, their time and the size of their requests are all bounded. */
#pragma once

#include "base/error.h"
#include "observe/node_status.h"

#include <uv.h>

struct metrics_server;

typedef struct node_status node_status_getter(void *context, struct arena *arena);

/* "[HOST:]PORT": on loopback unless a host is given, and on a free port for 0. */
bool metrics_endpoint_is_valid(const char *endpoint);

/* Logs where it listens. `get_status` is called only from the loop, for scrapes. */
struct metrics_server *metrics_open(uv_loop_t *loop, const char *endpoint,
                                    node_status_getter *get_status, void *context,
                                    struct error *error);

/* For each of this launcher's events, as a line of events.jsonl. `context` is the server. */
void metrics_on_event(void *context, const char *line, size_t length);

/* Takes NULL too. */
void metrics_close(struct metrics_server *server);
