/* A node's placement in a generation, as the coordinator assigns it, and the ranks and endpoints of
 * its workers that follow from it. */
#pragma once

#include "base/buffer.h"
#include "job/generation.h"

/* Over the whole job, so that any sum of them is an int. */
#define MAX_RANKS (MAX_NODES * MAX_WORKERS)

struct placement {
    int generation;
    int restarts;
    int max_restarts;
    int nodes;
    int node_rank;
    int trainer_nodes; /* PyTorch's variables count only the nodes that have trainers */
    int trainer_node_rank;
    struct role_counts totals;
    struct role_counts before; /* on nodes of lower rank */
    const char *address;       /* this node's */
    const char *store;         /* "host:port" */
    const char *barrier;       /* likewise, or empty */
    const char *node_list;     /* an entry for each node, if this one has asked for it */
};

/* `ports` has one for each of the node's workers, separated by commas, or is empty. */
void node_list_add(struct buffer *node_list, const char *address, const struct role_counts *counts,
                   const char *ports);
bool node_list_ports_fit(const char *ports, int workers);
/* This node's, in that form. Call it before placement_apply(). */
const char *node_list_own_ports(struct generation *generation, const struct job_spec *spec);

/* Whether this node needs to know every other. That costs the square of the job's size. */
bool node_list_is_needed(const struct job_spec *spec);

/* False if the placement makes no sense for this node. */
bool placement_apply(struct generation *generation, const struct job_spec *spec,
                     const struct placement *placement);

/* For a dry run: places the node in a job whose other nodes are like it. */
void placement_for_dry_run(struct generation *generation, const struct job_spec *spec);
