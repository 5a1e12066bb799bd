#include "base/loop.h"

#include "base/alloc.h"

#include <stdlib.h>

struct timer {
    uv_timer_t handle;
    loop_callback *callback;
    void *context;
};

struct io_watcher {
    uv_poll_t handle;
    loop_callback *callback;
    void *context;
    int events;
};

static void free_owner(uv_handle_t *handle)
{
    free(handle->data);
}

static void on_timer(uv_timer_t *handle)
{
    struct timer *timer = handle->data;
    timer->callback(timer->context);
}

struct timer *timer_new(uv_loop_t *loop, loop_callback *callback, void *context)
{
    struct timer *timer = xcalloc(1, sizeof *timer);
    *timer = (struct timer){.callback = callback, .context = context};
    uv_timer_init(loop, &timer->handle);
    timer->handle.data = timer;
    return timer;
}

void timer_set(struct timer *timer, millis at)
{
    if (at == NEVER) {
        uv_timer_stop(&timer->handle);
        return;
    }
    uv_update_time(timer->handle.loop);
    millis delay = at - clock_now();
    /* Never 0, or a timer that sets itself again would starve signals and sockets. */
    uv_timer_start(&timer->handle, on_timer, delay > 1 ? (uint64_t)delay : 1, 0);
}

void timer_free(struct timer *timer)
{
    if (timer)
        uv_close((uv_handle_t *)&timer->handle, free_owner);
}

static void on_poll(uv_poll_t *handle, int status, int events)
{
    (void)events;
    struct io_watcher *watcher = handle->data;
    /* libuv stops watching after an error, though more may be left to read before it. */
    if (status < 0)
        uv_poll_start(handle, watcher->events, on_poll);
    watcher->callback(watcher->context);
}

struct io_watcher *io_watcher_new(uv_loop_t *loop, int fd, int events, loop_callback *callback,
                                  void *context)
{
    struct io_watcher *watcher = xcalloc(1, sizeof *watcher);
    *watcher = (struct io_watcher){.callback = callback, .context = context};
    uv_poll_init(loop, &watcher->handle, fd);
    watcher->handle.data = watcher;
    io_watcher_set_events(watcher, events);
    return watcher;
}

void io_watcher_set_events(struct io_watcher *watcher, int events)
{
    if (events != watcher->events)
        uv_poll_start(&watcher->handle, events, on_poll);
    watcher->events = events;
}

void io_watcher_free(struct io_watcher *watcher)
{
    if (watcher)
        uv_close((uv_handle_t *)&watcher->handle, free_owner);
}
