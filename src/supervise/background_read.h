/* Reads other processes on detached threads, one item for each worker.
 *
 * Reading the memory of a process that is stuck in the kernel blocks the reader, perhaps for ever,
 * so the event loop never does it. The loop takes the items that are done by a deadline. The batch
 * is reference-counted, and a thread that returns late frees it. */
#pragma once

#include "base/alloc.h"
#include "base/loop.h"

#include <stdatomic.h>

enum {
    MAX_READ_THREADS = 16
};

enum read_state {
    READ_PENDING,
    READ_STARTED,
    READ_DONE, /* only then may the loop look at what the thread has written */
};

struct background_read {
    /* Set by the caller, before background_read_start(). */
    struct arena arena; /* freed with the batch */
    void *data;
    void (*read_item)(void *data, int index);
    void (*free_data)(void *data); /* optional; may run on any thread */

    int count;
    _Atomic enum read_state *states;
    atomic_int references, next, done;
    int done_fd; /* an eventfd, readable once all items are done */
    struct io_watcher *watcher;
    struct timer *timer;
};

struct background_read *background_read_new(void);
/* With no more than MAX_READ_THREADS in any case. With none, the items stay pending. */
void background_read_start(struct background_read *batch, int count, int max_threads);

/* Blocks until all items are done, or for `timeout`. */
void background_read_wait(struct background_read *batch, millis timeout);
/* Calls back at that point instead. The callback must release the batch. */
void background_read_notify(struct background_read *batch, uv_loop_t *loop, millis timeout,
                            loop_callback *on_done, void *context);

/* Cancels the callback, and the items that have not been started. Takes NULL too. */
void background_read_release(struct background_read *batch);

/* Of all batches, the blocked ones included. */
int background_read_thread_count(void);
