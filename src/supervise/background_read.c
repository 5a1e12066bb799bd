#include "supervise/background_read.h"

#include "base/thread.h"

#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

static atomic_int thread_count;

struct background_read *background_read_new(void)
{
    struct background_read *batch = xcalloc(1, sizeof *batch);
    batch->references = 1;
    /* Without it, as when descriptors have run out, a wait lasts for its whole time-out. */
    batch->done_fd = eventfd(0, EFD_CLOEXEC);
    return batch;
}

static void drop_reference(struct background_read *batch)
{
    if (--batch->references > 0)
        return;
    if (batch->free_data)
        batch->free_data(batch->data);
    if (batch->done_fd >= 0)
        close(batch->done_fd);
    arena_free(&batch->arena);
    free(batch);
}

static void *read_items(void *argument)
{
    struct background_read *batch = argument;
    for (int i; (i = batch->next++) < batch->count;) {
        batch->states[i] = READ_STARTED;
        batch->read_item(batch->data, i);
        batch->states[i] = READ_DONE;
        if (++batch->done == batch->count)
            eventfd_write(batch->done_fd, 1);
    }
    drop_reference(batch);
    thread_count--;
    return NULL;
}

void background_read_start(struct background_read *batch, int count, int max_threads)
{
    batch->count = count;
    batch->states = arena_alloc(&batch->arena, (size_t)count, sizeof *batch->states);
    int started = 0;
    for (; started < count && started < max_threads && started < MAX_READ_THREADS; started++) {
        pthread_t thread;
        batch->references++;
        thread_count++;
        if (!thread_create(&thread, read_items, batch)) {
            batch->references--;
            thread_count--;
            break;
        }
        pthread_detach(thread);
    }
    if (started == 0) /* there is nothing to wait for */
        eventfd_write(batch->done_fd, 1);
}

void background_read_wait(struct background_read *batch, millis timeout)
{
    if (timeout > 0)
        poll(&(struct pollfd){.fd = batch->done_fd, .events = POLLIN}, 1, (int)timeout);
}

void background_read_notify(struct background_read *batch, uv_loop_t *loop, millis timeout,
                            loop_callback *on_done, void *context)
{
    if (batch->done_fd >= 0)
        batch->watcher = io_watcher_new(loop, batch->done_fd, UV_READABLE, on_done, context);
    batch->timer = timer_new(loop, on_done, context);
    timer_set(batch->timer, clock_now() + timeout);
}

void background_read_release(struct background_read *batch)
{
    if (!batch)
        return;
    batch->next = batch->count;
    io_watcher_free(batch->watcher);
    timer_free(batch->timer);
    drop_reference(batch);
}

int background_read_thread_count(void)
{
    return thread_count;
}
