/* Timers and I/O watchers on libuv's event loop. Unlike libuv's handles they can be freed at any
 * time, even in their own callback. */
#pragma once

#include "base/clock.h"

#include <uv.h>

typedef void loop_callback(void *context);

struct timer;

struct timer *timer_new(uv_loop_t *loop, loop_callback *callback, void *context);
/* Takes the place of the time that was set before. NEVER stops the timer. */
void timer_set(struct timer *timer, millis at);
/* Takes NULL too, as io_watcher_free() does. */
void timer_free(struct timer *timer);

struct io_watcher;

/* Calls back while `fd` is ready for `events` (UV_READABLE, UV_WRITABLE) or has an error.
 * Makes `fd` non-blocking. */
struct io_watcher *io_watcher_new(uv_loop_t *loop, int fd, int events, loop_callback *callback,
                                  void *context);
void io_watcher_set_events(struct io_watcher *watcher, int events);
/* Leaves the descriptor open. Close that only afterwards. */
void io_watcher_free(struct io_watcher *watcher);
