#include "base/thread.h"

#include "base/files.h"

#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef SYS_close_range
#define SYS_close_range 436 /* on every architecture; glibc 2.28 is older than the call */
#endif

enum {
    UNSHARE_TABLE = 1 << 1, /* CLOSE_RANGE_UNSHARE */
};

void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

void condition_wait(pthread_cond_t *condition, pthread_mutex_t *lock, millis timeout)
{
    struct timespec deadline = clock_after(CLOCK_MONOTONIC, timeout);
    pthread_cond_timedwait(condition, lock, &deadline);
}

int thread_count_cores(void)
{
    cpu_set_t cpus;
    return sched_getaffinity(0, sizeof cpus, &cpus) == 0 ? CPU_COUNT(&cpus) : CPU_SETSIZE;
}

bool thread_create(pthread_t *thread, void *(*body)(void *), void *argument)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int result = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return result == 0;
}

bool thread_start(struct thread *thread, void *(*body)(void *), void *argument)
{
    thread->stop_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (thread->stop_fd < 0)
        return false;
    thread->is_running = thread_create(&thread->id, body, argument);
    if (!thread->is_running)
        close(thread->stop_fd);
    return thread->is_running;
}

bool thread_sleep(const struct thread *thread, millis duration)
{
    struct pollfd stop = {.fd = thread->stop_fd, .events = POLLIN};
    return poll(&stop, 1, (int)clock_later(0, clock_earlier(duration, INT_MAX))) <= 0;
}

bool thread_stop_within(struct thread *thread, millis timeout)
{
    if (!thread->is_running)
        return true;
    thread->is_running = false;
    eventfd_write(thread->stop_fd, 1);
    if (timeout == NEVER) {
        pthread_join(thread->id, NULL);
    } else {
        /* glibc 2.28 has no join on the monotonic clock. */
        struct timespec deadline = clock_after(CLOCK_REALTIME, timeout);
        if (pthread_timedjoin_np(thread->id, NULL, &deadline) != 0) {
            pthread_detach(thread->id);
            return false;
        }
    }
    close(thread->stop_fd);
    return true;
}

void thread_stop(struct thread *thread)
{
    thread_stop_within(thread, NEVER);
}

/* Returns a number above all descriptors in the new table, or 0 if it is still shared. Containers
 * often refuse unshare(), and kernels before 5.9 lack close_range(). */
static int unshare_table(int highest_kept)
{
#ifdef __SANITIZE_THREAD__ /* which tells descriptors apart by their numbers alone */
    (void)highest_kept;
    return 0;
#else
    if (syscall(SYS_close_range, highest_kept + 1, ~0U, UNSHARE_TABLE) == 0)
        return highest_kept + 1;
    long long size = proc_file_number("/proc/thread-self/status", "FDSize:");
    return size > 0 && unshare(CLONE_FILES) == 0 ? (int)size : 0;
#endif
}

bool thread_take_own_descriptors(const int *kept, int count)
{
    int highest = STDERR_FILENO;
    for (int i = 0; i < count; i++)
        highest = kept[i] > highest ? kept[i] : highest;
    int end = unshare_table(highest);
    for (int fd = 0; fd < end; fd++) {
        bool is_kept = false;
        for (int i = 0; i < count; i++)
            is_kept |= kept[i] == fd;
        if (!is_kept && fd <= STDERR_FILENO)
            file_replace_with_null(fd);
        else if (!is_kept)
            close(fd);
    }
    return end > 0;
}
