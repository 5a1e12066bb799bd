/* The list of absent nodes: those that were lost, and those of a previous coordinator.
 *
 * A node is fenced once its workers cannot be running, which is when its lease ends, its launcher
 * is found dead, or it is back and ready. The coordinator plans no generation before all are
 * fenced, and does not end the job for lack of nodes while any may come back. */
#pragma once

#include "rendezvous/coordinator/coordinator.h"

struct absent_node {
    struct liveness_address launcher;
    int rank; /* if all that is known is its rank in an inherited generation; else -1 */
    const char *name;
    millis lease_end;      /* 0 once it is fenced */
    millis expected_until; /* it may come back until then */
    bool is_probed;
};

/* Set `setup`, for its probe effect, and zero the rest. */
struct fencing {
    const struct coordinator_setup *setup;
    struct absent_node *nodes;
    int count, capacity;
    int unfenced;
    bool has_expired_lease; /* of a node that was not known to be dead; ever */
};

/* Copies the texts. Probes the launcher until `probe_until`, unless that is 0. Returns when
 * fencing_expire() is due for it. */
millis fencing_add(struct fencing *fencing, struct absent_node node, millis probe_until);

/* A node has been admitted, or has become ready. `former_rank` is its rank in the latest
 * generation, or -1. */
void fencing_on_return(struct fencing *fencing, const struct hello *hello, bool is_ready,
                       int former_rank, millis now);
void fencing_on_death(struct fencing *fencing, int64_t identity);
/* Removes those that are known only by their rank. */
void fencing_forget_ranks(struct fencing *fencing);

/* Returns when it is next due. */
millis fencing_expire(struct fencing *fencing, millis now);
void fencing_free(struct fencing *fencing);
