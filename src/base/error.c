#include "base/error.h"

#include "base/log.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

void error_set(struct error *error, enum error_kind kind, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->kind = kind;
    error->exit_status = 0;
}

int exit_status_of_wait(int wait_status)
{
    return WIFEXITED(wait_status) ? WEXITSTATUS(wait_status)
                                  : STATUS_SIGNAL_BASE + WTERMSIG(wait_status);
}

int error_exit_status(const struct error *error)
{
    static const int statuses[ERROR_KIND_COUNT] = {
        [ERROR_NONE] = 0,
        [ERROR_FAILED] = STATUS_INTERNAL,
        [ERROR_INVALID] = STATUS_USAGE,
        [ERROR_UNAVAILABLE] = STATUS_TIMED_OUT, /* it is reported once the retries have run out */
        [ERROR_TIMED_OUT] = STATUS_TIMED_OUT,
        [ERROR_INTERRUPTED] = STATUS_SIGNAL_BASE + SIGINT,
        [ERROR_TABLE_FULL] = STATUS_INTERNAL,
        [ERROR_NOT_FOUND] = STATUS_NOT_FOUND,
        [ERROR_CANNOT_EXECUTE] = STATUS_CANNOT_EXECUTE,
    };
    return error->exit_status ? error->exit_status : statuses[error->kind];
}

int error_report(const struct error *error)
{
    log_error("%s", error->message);
    return error_exit_status(error);
}
