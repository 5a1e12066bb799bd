/* How attempts and jobs end, in terms that all nodes share. The numbers travel between them. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>

enum outcome {
    OUTCOME_OPEN,
    OUTCOME_SUCCEEDED,
    OUTCOME_FAILED, /* with no restart left */
    OUTCOME_FATAL_STATUS,
    OUTCOME_SIGNALLED,
    OUTCOME_START_FAILED,
    OUTCOME_UNKILLABLE,
    OUTCOME_REFUSED,
    OUTCOME_TIMED_OUT, /* waiting for nodes or for the coordinator */
    OUTCOME_PORT_BLOCKED,
    OUTCOME_UNHEALTHY, /* too many nodes were set aside */
    OUTCOME_COUNT,
};

/* As events have it. */
const char *outcome_name(enum outcome outcome);

/* What a worker's failure asks of the other workers, from the least urgent up. */
enum failure_kind {
    FAILURE_NONE,
    FAILURE_LOST_PEER, /* so they are left alone for a while, to show the cause */
    FAILURE_LATE_PEER, /* the same, where the cause may be long past */
    FAILURE_OWN,
};

/* What the nature of a worker's failure says for its being the cause, from the most down. */
enum cause_priority {
    CAUSE_OWN_ERROR, /* a crash, or an error that no peer's failure is known to bring */
    CAUSE_UNKNOWN_ERROR,
    CAUSE_BROKEN_CONNECTION,
    CAUSE_VICTIM,
    CAUSE_NONE,
};

/* What is known of one worker's failure, or of the likeliest cause on one node. */
struct evidence {
    enum cause_priority claim;
    millis began_after, began_by;
    bool is_silent;        /* it gave no error, so it may have begun to fail long before it ended */
    bool is_proven_victim; /* the framework itself reported that a peer was missing */
    int order;             /* in which the failures were noticed */
};

/* Which is the cause: the one that began first, and of those that may have, the best claim. -1 if
 * none has a claim. */
int evidence_choose(const struct evidence *all, int count);

enum completion {
    COMPLETION_NONE,
    COMPLETION_FINISHING, /* some trainer has finished */
    COMPLETION_TRAINED,   /* all have */
};
