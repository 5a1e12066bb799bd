/* Threads that take no signals, and background threads that can be asked to stop. */
#pragma once

#include "base/clock.h"

#include <pthread.h>
#include <stdbool.h>

/* A condition whose timed waits go by the monotonic clock. */
void condition_init(pthread_cond_t *condition);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, millis timeout);

/* The number of cores that this process may use. */
int thread_count_cores(void);

/* pthread_create() with all signals blocked, so that none is delivered to the thread by chance. */
bool thread_create(pthread_t *thread, void *(*body)(void *), void *argument);

/* A stoppable thread. Zeroed, it is not running, and stopping it does nothing. */
struct thread {
    pthread_t id;
    int stop_fd; /* readable once the thread is asked to stop, for its poll() or event loop */
    bool is_running;
};

bool thread_start(struct thread *thread, void *(*body)(void *), void *argument);
/* For the thread itself. Returns false, at once, if it has been asked to stop. */
bool thread_sleep(const struct thread *thread, millis duration);
/* Asks it to stop, and joins it. */
void thread_stop(struct thread *thread);
/* The same for one that may be blocked in a driver or on a disk. After `timeout` it is detached and
 * this returns false; what the thread uses, `thread` included, must then never be freed. */
bool thread_stop_within(struct thread *thread, millis timeout);

/* Gives the calling thread a table of descriptors of its own, with only `kept` in it. False if the
 * system refuses, and the table is still shared. */
bool thread_take_own_descriptors(const int *kept, int count);
