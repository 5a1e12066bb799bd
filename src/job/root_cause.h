/* Chooses the root cause of a failed attempt. It does no I/O.
 *
 * When one rank dies, its peers die too, of broken connections and time-outs, and are often the
 * first to exit. So the cause is the failure that began first and is no known victim. One rule,
 * root_cause_choose(), picks it among a node's workers and then among the nodes' picks. If there
 * are only victims, the blame goes to a rank that exited with 0 too early; failing that, the ranks
 * that the victims were waiting for are named as suspects. */
#pragma once

#include "job/failure.h"

/* The index of the cause, or -1 if all have CAUSE_NONE. Where the times are too close to tell
 * which began first, the higher priority wins. */
int root_cause_choose(const struct evidence *all, int count);

/* The same for nodes, whose times must be on one clock. */
int root_cause_choose_node(const struct node_failure *nodes, int count);

struct root_cause {
    struct failure failure; /* without `next`; it points into the arguments */
    int blamed_node;        /* -1 unless that node is clearly at fault */
};

/* Merges the nodes' failures into the job's. `hang` is the watchdog's, if the workers were stopped
 * for one. If it is NULL, some node must have a cause. */
struct root_cause root_cause_merge(struct arena *arena, const struct node_failure *nodes, int count,
                                   const struct failure *hang);
