/* How many nodes a job has, and what runs on each. */
#pragma once

#include <stdbool.h>

/* A count of 0 has not been given. */
struct topology {
    int nodes;
    int min_nodes; /* below `nodes` in an elastic job */
    /* Of a parameter-server job, over all nodes. Without them the launcher's line decides. */
    int servers, trainers;
    int workers;      /* of a collective job, on each node; likewise */
    bool roles_apart; /* a node for each server, and then one for each trainer */
};

struct share {
    int servers, trainers;
};

struct share shape_share(const struct topology *topology, int node);
