/* Signals as ordinary input, read from a signalfd, and the submitting process's event loop. */
#pragma once

#include "base/loop.h"

#include <stdbool.h>
#include <sys/signalfd.h>

/* An interrupt is SIGINT, SIGTERM, SIGHUP or SIGQUIT. From here on they are blocked, so that a
 * submission can clean up after itself, and SIGPIPE is too. One that was ignored stays so. */
void interrupts_begin(void);
/* For a process that is about to execute something else. */
void interrupts_end(void);
/* Readable while one is pending. -1 before they are blocked. */
int interrupts_fd(void);
bool interrupts_pending(void);
/* The next signal's number, or 0. After a SIGINT it calls interrupts_drop_repeats(). */
int interrupts_take(void);
/* One Ctrl-C can arrive several times: timeout(1) signals both its child and its group, and other
 * wrappers pass on what the terminal has sent to all. This waits a moment, and drops those. */
void interrupts_drop_repeats(void);
/* Takes a SIGINT if one is pending, and does not wait. */
bool interrupts_take_sigint(void);

/* The loop on which back ends serve their ssh sessions, log streams and timers. */
uv_loop_t *submit_loop(void);
/* Runs it until submit_loop_wake() is called, until `deadline`, or if `is_interruptible` until an
 * interrupt is pending. */
void submit_loop_run(millis deadline, bool is_interruptible);
void submit_loop_wake(void);

/* Blocks `signals`, which end with 0, for good. It blocks SIGPIPE and SIGXFSZ too, so that writes
 * fail instead. Returns a signalfd for `signals`. */
int signals_block(const int *signals);

typedef void signal_callback(void *context, const struct signalfd_siginfo *info);
struct signal_watcher;

/* signals_block(), and a callback on `loop` for each signal. */
struct signal_watcher *signal_watcher_new(uv_loop_t *loop, const int *signals,
                                          signal_callback *callback, void *context);
void signal_watcher_free(struct signal_watcher *watcher);
