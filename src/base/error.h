/* Errors: a kind that callers can act on, and a sentence for the user. */
#pragma once

#include "base/alloc.h"

#include <stdbool.h>

/* Longboat's own exit statuses, which follow the shell and timeout(1). */
enum exit_status {
    STATUS_USAGE = 2,
    STATUS_TIMED_OUT = 124,
    STATUS_INTERNAL = 125,
    STATUS_CANNOT_EXECUTE = 126,
    STATUS_NOT_FOUND = 127,
    STATUS_SIGNAL_BASE = 128,
};

/* The numbers are part of the table protocol. */
enum error_kind {
    ERROR_NONE,
    ERROR_FAILED,      /* none of the others */
    ERROR_INVALID,     /* bad input or settings, so a retry cannot help */
    ERROR_UNAVAILABLE, /* the peer is not serving now; may be retried, there or on another peer */
    ERROR_TIMED_OUT,
    ERROR_INTERRUPTED,
    ERROR_TABLE_FULL,
    ERROR_NOT_FOUND,
    ERROR_CANNOT_EXECUTE,
    ERROR_KIND_COUNT,
};

/* Zeroed, it is no error. */
struct error {
    enum error_kind kind;
    int exit_status; /* of another process, which this one passes on; or 0 to go by `kind` */
    char message[1024];
};

void error_set(struct error *error, enum error_kind kind, const char *format, ...) PRINTF_LIKE(3);

/* Both are false, so that a function can end with `return fail(...)`. */
#define fail(error, kind, ...) (error_set((error), (kind), __VA_ARGS__), false)
#define fail_invalid(error, ...) fail((error), ERROR_INVALID, __VA_ARGS__)

/* As fail(), where another process has ended with `status`, which this one is to pass on. */
#define fail_with_status(error, status, ...) \
    (error_set((error), ERROR_FAILED, __VA_ARGS__), (error)->exit_status = (status), false)

/* A status from waitpid() as a shell gives it. */
int exit_status_of_wait(int wait_status);

int error_exit_status(const struct error *error);

/* Logs it, and returns the exit status. */
int error_report(const struct error *error);
