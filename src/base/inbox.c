#include "base/inbox.h"

#include "base/alloc.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>

struct inbox_item {
    STAILQ_ENTRY(inbox_item) next;
    loop_callback *function;
    void *argument;
};

struct inbox {
    int fd;
    struct io_watcher *watcher; /* NULL once it is closed */
    pthread_mutex_t lock;
    pthread_cond_t has_run;
    STAILQ_HEAD(, inbox_item) items;
    uint64_t posted, done;
};

static void run_items(void *context)
{
    struct inbox *inbox = context;
    eventfd_read(inbox->fd, &(eventfd_t){0});
    pthread_mutex_lock(&inbox->lock);
    /* Only those that were there, so that a busy thread cannot hold the loop. */
    for (uint64_t last = inbox->posted; inbox->done < last; inbox->done++) {
        struct inbox_item *item = STAILQ_FIRST(&inbox->items);
        STAILQ_REMOVE_HEAD(&inbox->items, next);
        pthread_mutex_unlock(&inbox->lock);
        item->function(item->argument);
        free(item);
        pthread_mutex_lock(&inbox->lock);
    }
    pthread_cond_broadcast(&inbox->has_run);
    pthread_mutex_unlock(&inbox->lock);
}

struct inbox *inbox_new(uv_loop_t *loop)
{
    int fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (fd < 0)
        return NULL;
    struct inbox *inbox = xcalloc(1, sizeof *inbox);
    *inbox = (struct inbox){.fd = fd,
                            .watcher = io_watcher_new(loop, fd, UV_READABLE, run_items, inbox),
                            .lock = PTHREAD_MUTEX_INITIALIZER,
                            .has_run = PTHREAD_COND_INITIALIZER};
    STAILQ_INIT(&inbox->items);
    return inbox;
}

int inbox_fd(const struct inbox *inbox)
{
    return inbox->fd;
}

static bool add(struct inbox *inbox, loop_callback *function, void *argument, bool waits)
{
    struct inbox_item *item = xcalloc(1, sizeof *item);
    *item = (struct inbox_item){.function = function, .argument = argument};
    pthread_mutex_lock(&inbox->lock);
    STAILQ_INSERT_TAIL(&inbox->items, item, next);
    uint64_t number = ++inbox->posted;
    eventfd_write(inbox->fd, 1);
    while (waits && inbox->done < number && inbox->watcher)
        pthread_cond_wait(&inbox->has_run, &inbox->lock);
    bool has_run = inbox->done >= number;
    pthread_mutex_unlock(&inbox->lock);
    return has_run;
}

void inbox_post(struct inbox *inbox, loop_callback *function, void *argument)
{
    add(inbox, function, argument, false);
}

bool inbox_call(struct inbox *inbox, loop_callback *function, void *argument)
{
    return add(inbox, function, argument, true);
}

void inbox_close(struct inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    io_watcher_free(inbox->watcher);
    inbox->watcher = NULL;
    pthread_cond_broadcast(&inbox->has_run);
    pthread_mutex_unlock(&inbox->lock);
}

void inbox_free(struct inbox *inbox)
{
    for (struct inbox_item *item = STAILQ_FIRST(&inbox->items), *next; item; item = next) {
        next = STAILQ_NEXT(item, next);
        free(item);
    }
    close(inbox->fd);
    free(inbox);
}
