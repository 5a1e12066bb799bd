#include "submit/topology.h"

/* How many of `count` cards fall to `node`, when the dealing starts at `first`. */
static int dealt(int count, int nodes, int first, int node)
{
    return count / nodes + ((node - first + nodes) % nodes < count % nodes);
}

struct share shape_share(const struct topology *shape, int node)
{
    if (shape->roles_apart)
        return (struct share){node < shape->servers, node >= shape->servers};
    /* A spare takes after the node that is as far from the start. */
    node %= shape->nodes;
    /* The trainers go on where the servers stopped, so that no node is left with nothing. */
    return (struct share){
        dealt(shape->servers, shape->nodes, 0, node),
        dealt(shape->trainers, shape->nodes, shape->servers % shape->nodes, node)};
}
