/* Before workers start, each node listens on the ports that its workers will serve, and connects to
 * those of other nodes. A firewall then shows as an error that names both ends, not as a hang. */
#pragma once

#include "base/loop.h"
#include "job/generation.h"

/* Both texts are NULL if all ports could be reached. It may free the check. */
typedef void port_check_callback(void *context, const char *blocked, const char *reason);

struct port_check;

/* Listens on this node's ports. Call it before the placement is applied to the generation. */
struct port_check *port_check_open(uv_loop_t *loop, const struct job_spec *spec,
                                   const struct generation *generation, struct error *error);

/* Tries the store, the barrier, the helpers' endpoints and `next_node`. */
void port_check_run(struct port_check *check, const struct generation *generation,
                    const char *next_node, port_check_callback *on_done, void *context);

/* Takes NULL too. */
void port_check_free(struct port_check *check);
