/* How attempts and jobs end, in terms that all nodes share. The numbers are sent between nodes. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>

enum outcome {
    OUTCOME_OPEN, /* the job goes on */
    OUTCOME_SUCCEEDED,
    OUTCOME_FAILED, /* with no restart left */
    OUTCOME_FATAL_STATUS,
    OUTCOME_SIGNALLED,
    OUTCOME_START_FAILED,
    OUTCOME_UNKILLABLE,
    OUTCOME_REFUSED,
    OUTCOME_TIMED_OUT, /* waiting for nodes or for the coordinator */
    OUTCOME_PORT_BLOCKED,
    OUTCOME_UNHEALTHY, /* too many nodes were quarantined */
    OUTCOME_COUNT,
};

/* As events have it. */
const char *outcome_name(enum outcome outcome);

/* How a worker failed, from the least urgent up. It decides how soon the others are stopped. */
enum failure_kind {
    FAILURE_NONE,
    FAILURE_REPEATED, /* the last attempt's early error, so the others get a while to have it too */
    FAILURE_LOST_PEER, /* so the others are left alone for a while, to show the cause */
    FAILURE_LATE_PEER, /* the same after a time-out, whose cause may be long past */
    FAILURE_OWN,
};

enum completion {
    COMPLETION_NONE,
    COMPLETION_FINISHING, /* some trainer has finished */
    COMPLETION_TRAINED,   /* all have */
};
