/* Long waits and their cancellation. A blocking call waits in slices. Between two, it checks its
 * timeout, logs once that it is waiting, and checks whether it has been cancelled. */
#pragma once

#include "base/clock.h"
#include "base/error.h"

#include <stdatomic.h>

enum {
    WAIT_SLICE_MS = 100,
};

/* Sets a hook for waits on the main thread, where an interpreter has signals to handle. */
void wait_set_interrupt_hook(int (*should_stop)(void *context), void *context);
/* The calling thread's waits are cancelled once `*is_cancelled` is set. */
void wait_set_cancel_flag(const atomic_bool *is_cancelled);

/* Fails with ERROR_INTERRUPTED if cancelled. Call it after each slice, holding no lock that
 * `should_stop` could take. */
bool wait_may_continue(struct error *error);

struct long_wait {
    millis since, timeout;
    bool has_logged;
};

static inline struct long_wait wait_begin(millis timeout)
{
    return (struct long_wait){.since = clock_now(), .timeout = timeout};
}

static inline bool wait_timed_out(const struct long_wait *wait)
{
    return clock_now() - wait->since >= wait->timeout;
}

/* True once, when the wait has become long enough to log. */
bool wait_should_log(struct long_wait *wait);

/* All three checks between two slices of a wait that wait_timeout bounds. `what` names the awaited
 * event in messages. */
bool wait_check(struct long_wait *wait, const char *what, struct error *error);
