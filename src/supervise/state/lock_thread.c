#include "supervise/state/lock_thread.h"

#include "base/thread.h"
#include "state/directory.h"

#include <stdlib.h>
#include <unistd.h>

enum {
    /* Another job that is waiting for the directory touches its lock now and then. */
    LOCK_TIMEOUT = 200,
    STOP_TIMEOUT = 500,
};

struct lock_thread {
    struct thread thread;
    char *dir;
    uint64_t job;
};

static void *hold_lock(void *context)
{
    struct lock_thread *locker = context;
    struct directory_lock lock;
    thread_take_own_descriptors(&locker->thread.stop_fd, 1);
    if (!directory_lock(&lock, locker->dir, locker->job, LOCK_TIMEOUT, false, &(struct error){0}))
        return NULL;
    while (thread_sleep(&locker->thread, NEVER))
        continue;
    close(lock.fd);
    return NULL;
}

struct lock_thread *lock_thread_start(const char *dir, uint64_t job)
{
    struct lock_thread *locker = xcalloc(1, sizeof *locker);
    *locker = (struct lock_thread){.dir = xstrdup(dir), .job = job};
    if (thread_start(&locker->thread, hold_lock, locker))
        return locker;
    lock_thread_stop(locker);
    return NULL;
}

bool lock_thread_stop(struct lock_thread *locker)
{
    if (!locker)
        return true;
    if (!thread_stop_within(&locker->thread, STOP_TIMEOUT))
        return false;
    free(locker->dir);
    free(locker);
    return true;
}
