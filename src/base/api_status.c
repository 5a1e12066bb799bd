#include "base/api_status.h"

static _Thread_local struct error last_error;

lb_status api_status(bool ok, const struct error *error)
{
    if (ok)
        return LB_OK;
    last_error = *error;
    switch (error->kind) {
    case ERROR_INVALID:
        return LB_INVALID;
    case ERROR_TIMED_OUT:
    case ERROR_UNAVAILABLE: /* which reaches the caller only once the retries have run out */
        return LB_TIMED_OUT;
    case ERROR_TABLE_FULL:
        return LB_FULL;
    case ERROR_INTERRUPTED:
        return LB_INTERRUPTED;
    default:
        return LB_FAILED;
    }
}

const char *api_last_error(void)
{
    return last_error.message;
}
