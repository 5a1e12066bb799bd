#include "base/api_status.h"

static _Thread_local struct error last_error;

lb_status api_status(bool ok, const struct error *error)
{
    if (ok)
        return LB_OK;
    last_error = *error;
    return error->kind == ERROR_INVALID       ? LB_INVALID
           : error->kind == ERROR_TIMED_OUT   ? LB_TIMED_OUT
           : error->kind == ERROR_TABLE_FULL  ? LB_FULL
           : error->kind == ERROR_INTERRUPTED ? LB_INTERRUPTED
                                              : LB_FAILED;
}

const char *api_last_error(void)
{
    return last_error.message;
}
