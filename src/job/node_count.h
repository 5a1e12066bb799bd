/* The sizes that a job may have, as --nnodes gives them: N, MIN:MAX, or a list such as 2,4,8. */
#pragma once

#include "base/alloc.h"

#include <stdbool.h>

#define MAX_NODES 16384
#define MAX_NODE_SIZES 128

/* For an error: what node_count_parse() takes. */
#define NODE_COUNT_FORMS "a number of nodes up to 16384, MIN:MAX, or a list such as 2,4,8"

struct node_count {
    int min, max;
    const char *sizes; /* a rising list from `min` to `max`, or blank if all between are allowed */
};

/* The node count of any struct with these members. */
#define NODE_COUNT_OF(config) \
    ((struct node_count){(config)->min_nodes, (config)->max_nodes, (config)->node_sizes})

/* A list may be in any order. One with no gaps is read as MIN:MAX. */
bool node_count_parse(struct arena *arena, const char *text, struct node_count *count);
/* The same text for counts that allow the same sizes. */
const char *node_count_format(struct arena *arena, struct node_count count);

/* The largest size that `nodes` can fill, or 0. */
int node_count_fit(struct node_count count, int nodes);
/* The smallest size above `nodes`, or 0. */
int node_count_next(struct node_count count, int nodes);

/* For a job that will never have more than `nodes`, so that it waits for no size beyond them. */
struct node_count node_count_limit(struct arena *arena, struct node_count count, int nodes);
