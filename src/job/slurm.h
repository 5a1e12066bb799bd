/* `--nnodes auto`: a job's nodes from the Slurm allocation that the launcher runs in. */
#pragma once

#include "job/spec.h"

/* Fills in the rendezvous's node count, rank and scope. `source` is the option, for messages. */
bool slurm_read_allocation(struct job_spec *spec, const char *source, struct error *error);

/* Makes the allocation's first node the coordinator, on a port derived from the job's id. */
bool slurm_read_coordinator(struct job_spec *spec, struct error *error);

/* That endpoint, as seen from the first node or from another one. `ports` may be NULL. */
bool slurm_find_coordinator(const struct env *env, bool is_first, const struct port_range *ports,
                            struct endpoint *endpoint, struct error *error);

/* The first name in a list such as "gpu[07-09,12],login1", or NULL. */
const char *slurm_first_node(struct arena *arena, const char *list);
