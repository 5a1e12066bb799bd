/* An early error is one with which workers fail before any progress, and which no transient fault
 * explains. An attempt repeats one if all its ranks fail with the early error of the attempt
 * before, and another restart would then be of no use. It does no I/O.
 *
 * The first failure has the other ranks stopped, perhaps just before they would fail too. So for
 * the first attempt it is enough that no rank shows otherwise. The second is told of the error, and
 * when that comes again, the other ranks get --cause-timeout to fail by themselves. */
#pragma once

#include "job/roles.h"

#include <stdbool.h>

enum {
    MAX_EARLY_ERROR_BYTES = 500
};

/* It is copied by value, and a zeroed one is none. */
struct early_error {
    int status;
    char text[MAX_EARLY_ERROR_BYTES];
    int rank, local_rank, node_rank, pid; /* of the worker, since the text may name them */
};

/* Takes the text without what differs from one process to the next: the name of `host`, the
 * addresses of objects, the times of day, and temporary files. */
void early_error_set_text(struct early_error *error, const char *text, const char *host);

/* Numbers must be equal too, unless each is its own worker's rank or pid. */
bool early_errors_match(const struct early_error *a, const struct early_error *b);

/* How the workers of a node, or of all nodes, ended. Zeroed, it says that they were stopped. */
struct early_failures {
    bool is_ruled_out;        /* by progress, a success, or a failure that is not `error` */
    bool may_have_progressed; /* which rules out any error but one that is plainly the code's */
    struct early_error error;
    struct role_counts workers; /* that failed with it */
};

/* Add them in the order of their ranks. It sets `is_ruled_out` as the sum requires. */
void early_failures_add(struct early_failures *sum, const struct early_failures *more);

/* What a coordinator keeps from one attempt to the next. Start it zeroed. */
struct early_history {
    struct early_error error; /* of the last attempt */
    bool is_partial;          /* it has come again, and on some ranks only */
};

/* Returns whether the attempt has repeated the error, on all trainers or all servers. */
bool early_history_add(struct early_history *history, const struct early_failures *failures,
                       const struct role_counts *totals);
