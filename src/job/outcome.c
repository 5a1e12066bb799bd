#include "job/outcome.h"

const char *outcome_name(enum outcome outcome)
{
    static const char *const names[OUTCOME_COUNT] = {
        [OUTCOME_OPEN] = "restart",          [OUTCOME_SUCCEEDED] = "succeeded",
        [OUTCOME_FAILED] = "failed",         [OUTCOME_FATAL_STATUS] = "fatal_status",
        [OUTCOME_SIGNALLED] = "signalled",   [OUTCOME_START_FAILED] = "start_failed",
        [OUTCOME_UNKILLABLE] = "unkillable", [OUTCOME_REFUSED] = "refused",
        [OUTCOME_TIMED_OUT] = "timed_out",   [OUTCOME_PORT_BLOCKED] = "port_blocked",
        [OUTCOME_UNHEALTHY] = "unhealthy",
    };
    return names[outcome];
}
