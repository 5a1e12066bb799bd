/* How the launcher of a `deepspeed` job's node meets the others. */
#pragma once

#include "job/deepspeed/resources.h"
#include "job/spec.h"

/* Fills the spec's id, nodes, rendezvous and ports. `own` is this node's among the hosts. */
bool deepspeed_read_nodes(struct job_spec *spec, const struct options *options,
                          const struct deepspeed_resources *resources, const struct host **own,
                          struct error *error);
