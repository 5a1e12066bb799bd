/* Before workers start, each node stands in for its own on the ports that others will need, and
 * tries theirs. A firewall then shows as an error with both ends, and not as a hang. */
#pragma once

#include "base/loop.h"
#include "job/generation.h"

/* Both texts are NULL if all ports could be reached. It may free the check. */
typedef void port_check_result(void *context, const char *blocked, const char *reason);

struct port_check;

/* Listens on this node's ports. Call it before the generation is placed. */
struct port_check *port_check_open(uv_loop_t *loop, const struct job_spec *spec,
                                   const struct generation *generation, struct error *error);

/* Tries the store, the barrier, the helpers' endpoints and `neighbour`. */
void port_check_run(struct port_check *check, const struct generation *generation,
                    const char *neighbour, port_check_result *result, void *context);

/* Takes NULL too. */
void port_check_free(struct port_check *check);
