#include "ps/wire/long_wait.h"

#include "base/log.h"

#include <sys/syscall.h>
#include <unistd.h>

enum {
    LOG_AFTER_MS = 5000
};

static int (*_Atomic main_should_stop)(void *context);
static void *_Atomic main_context;
static _Thread_local const atomic_bool *cancel_flag;

void wait_set_interrupt_hook(int (*should_stop)(void *context), void *context)
{
    main_context = context;
    main_should_stop = should_stop;
}

void wait_set_cancel_flag(const atomic_bool *is_cancelled)
{
    cancel_flag = is_cancelled;
}

/* A signal handler that it runs may make a call of its own, and is not interrupted in turn. */
static bool main_thread_stops(void)
{
    static bool is_in_hook;
    int (*should_stop)(void *context) = main_should_stop;
    if (!should_stop || syscall(SYS_gettid) != getpid() || is_in_hook)
        return false;
    is_in_hook = true;
    bool stops = should_stop(main_context);
    is_in_hook = false;
    return stops;
}

bool wait_may_continue(struct error *error)
{
    if ((cancel_flag && *cancel_flag) || main_thread_stops())
        return fail(error, ERROR_INTERRUPTED, "the wait was interrupted");
    return true;
}

bool wait_should_log(struct long_wait *wait)
{
    if (wait->has_logged || clock_now() - wait->since < LOG_AFTER_MS)
        return false;
    wait->has_logged = true;
    return true;
}

bool wait_check(struct long_wait *wait, const char *what, struct error *error)
{
    if (wait_timed_out(wait))
        return fail(error, ERROR_TIMED_OUT, "gave up waiting for %s after %g s (wait_timeout)",
                    what, clock_seconds(wait->timeout));
    if (wait_should_log(wait))
        log_info("waiting for %s", what);
    return wait_may_continue(error);
}
