#include "submit/topology.h"

/* How many of `count` cards fall to `node`, when the dealing starts at `first`. */
static int dealt(int count, int nodes, int first, int node)
{
    return count / nodes + ((node - first + nodes) % nodes < count % nodes);
}

struct share shape_share(const struct topology *topology, int node)
{
    if (topology->roles_apart)
        return (struct share){node < topology->servers, node >= topology->servers};
    /* A spare takes after the node that is as far from the start. */
    node %= topology->nodes;
    /* The trainers go on where the servers stopped, so that no node is left with nothing. */
    return (struct share){
        dealt(topology->servers, topology->nodes, 0, node),
        dealt(topology->trainers, topology->nodes, topology->servers % topology->nodes, node)};
}
