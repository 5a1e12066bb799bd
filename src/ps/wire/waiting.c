#include "ps/wire/waiting.h"

#include <sys/syscall.h>
#include <unistd.h>

enum {
    NOTICE_AFTER = 5000
};

static int (*_Atomic main_should_stop)(void *context);
static void *_Atomic main_context;
static _Thread_local const atomic_bool *own_flag;

void waiting_ask(int (*should_stop)(void *context), void *context)
{
    main_context = context;
    main_should_stop = should_stop;
}

void waiting_obey(const atomic_bool *is_called_off)
{
    own_flag = is_called_off;
}

/* A signal handler that it runs may make a call of its own, and is not interrupted in turn. */
static bool main_thread_stops(void)
{
    static bool is_asking;
    int (*should_stop)(void *context) = main_should_stop;
    if (!should_stop || syscall(SYS_gettid) != getpid() || is_asking)
        return false;
    is_asking = true;
    bool stops = should_stop(main_context);
    is_asking = false;
    return stops;
}

bool waiting_goes_on(struct error *error)
{
    bool stops = (own_flag && *own_flag) || main_thread_stops();
    return !stops || fail(error, ERROR_INTERRUPTED, "the wait was interrupted");
}

bool wait_is_news(struct wait *wait)
{
    if (wait->has_told || clock_now() - wait->since < NOTICE_AFTER)
        return false;
    return wait->has_told = true;
}
