/* Turns an internal error into the public library's status and last error. */
#pragma once

#include "base/error.h"

#include <longboat/fleet.h>

/* The status for the caller. A failure is kept for this thread's lb_last_error(). */
lb_status api_status(bool ok, const struct error *error);
const char *api_last_error(void);
