#include "observe/file_queue.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/thread.h"
#include "base/work_queue.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

enum {
    /* Small writes are joined only this far behind, since it changes the order between files. */
    JOIN_AFTER = 100,
    MAX_JOINED_BYTES = 128 * 1024,
    /* A worker's last output cannot be throttled, so a disk that is only slow gets more room. */
    SLOW_DISK_ROOM_FACTOR = 8,
    POLL_INTERVAL = 50,
};

const struct file_queue_limits file_queue_defaults = {
    .throttle_bytes = (size_t)1 << 20,
    .max_bytes = (size_t)32 << 20,
    .throttle_time = 500,
    .late_after = 2000,
    .hung_after = 5000,
};

struct file_operation {
    struct file_queue *queue;
    file_task *task;
    void *context;
    enum file_load load;
    millis added_at;
    /* The lock guards these until it begins. */
    struct buffer data;
    uint64_t leader_number;
    struct file_operation **last; /* which points to it, or NULL */
};

struct file_queue_progress {
    uint64_t done;
    size_t bytes[LOAD_COUNT];
    millis added_at, began_at; /* of the current operation; 0 between two */
};

struct file_queue {
    struct file_queue_options options;
    struct work_queue *thread; /* if none can be started, the caller does the work */
    int wakeup_fd;
    bool has_started, has_own_fds;
    atomic_int failures;

    /* Used by the loop's thread. */
    struct file_queue *follower;
    struct io_watcher *watcher;
    struct timer *timer;
    millis wakeup_at;
    uint64_t added;
    TAILQ_HEAD(, file_waiter) waiters;
    bool has_warned_of_hang, has_explained_wait, has_given_up;

    pthread_mutex_t lock; /* guards all below, and is never held for I/O */
    struct file_queue_progress progress;
    uint64_t wake_when_done; /* the loop is woken when so many are done */
    int reason;
    char *failed_path; /* for that reason, until the loop has logged it */
    bool is_abandoned;
};

static struct file_queue_progress progress_of(struct file_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    struct file_queue_progress progress = queue->progress;
    pthread_mutex_unlock(&queue->lock);
    return progress;
}

static millis or_now(millis at)
{
    return at ? at : clock_now();
}

static millis stalled_for(struct file_queue_progress progress)
{
    return progress.began_at ? clock_now() - progress.began_at : 0;
}

static millis late_at(struct file_queue *queue)
{
    return or_now(progress_of(queue).added_at) + queue->options.limits.late_after;
}

/* Any thread may call it. */
static bool wait_for_operation(struct file_queue *queue, uint64_t number, millis deadline)
{
    while (queue->thread) {
        millis left = clock_earlier(deadline, late_at(queue)) - clock_now();
        if (work_queue_wait(queue->thread, number, left))
            break;
        if (left <= 0)
            return false;
    }
    return true;
}

/* False if the queue has been abandoned, and what its tasks use may be gone. */
static bool begin_operation(struct file_operation *operation)
{
    struct file_queue *queue = operation->queue;
    pthread_mutex_lock(&queue->lock);
    bool is_wanted = !queue->is_abandoned;
    if (is_wanted && operation->last)
        *operation->last = NULL;
    queue->progress.added_at = operation->added_at;
    queue->progress.began_at = clock_now();
    pthread_mutex_unlock(&queue->lock);
    return is_wanted;
}

static void run_operation(void *argument)
{
    struct file_operation *operation = argument;
    struct file_queue *queue = operation->queue;
    if (begin_operation(operation)) {
        if (operation->leader_number)
            wait_for_operation(queue->options.leader, operation->leader_number, NEVER);
        operation->task(operation->context, buffer_text(&operation->data), operation->data.length);
    }
    pthread_mutex_lock(&queue->lock);
    struct file_queue_progress *progress = &queue->progress;
    progress->bytes[operation->load] -= sizeof *operation + operation->data.length;
    progress->added_at = progress->began_at = 0;
    bool wakes = ++progress->done == queue->wake_when_done;
    pthread_mutex_unlock(&queue->lock);
    if (wakes)
        eventfd_write(queue->wakeup_fd, 1);
    buffer_free(&operation->data);
    free(operation);
}

static void wake_by(struct file_queue *queue, millis at)
{
    if (at >= queue->wakeup_at)
        return;
    queue->wakeup_at = at;
    timer_set(queue->timer, at);
}

/* Wakes the loop once the operation `number` is done. */
static void wake_after(struct file_queue *queue, uint64_t number)
{
    pthread_mutex_lock(&queue->lock);
    bool is_done = queue->progress.done >= number;
    if (!is_done &&
        (queue->wake_when_done <= queue->progress.done || number < queue->wake_when_done))
        queue->wake_when_done = number;
    pthread_mutex_unlock(&queue->lock);
    if (is_done)
        eventfd_write(queue->wakeup_fd, 1);
}

static void unshare_fds(void *argument)
{
    struct file_queue *queue = argument;
    int kept[FILE_QUEUE_MAX_FDS + 2] = {queue->wakeup_fd}, count = 1;
    for (int i = 0; i < queue->options.fd_count; i++)
        kept[count++] = queue->options.fds[i];
    /* A blocked thread must hold no pipe open. A sanitizer can still report to a file. */
    if (file_is_regular(STDERR_FILENO) && !file_is_remote(STDERR_FILENO))
        kept[count++] = STDERR_FILENO;
    queue->has_own_fds = thread_take_own_descriptors(kept, count);
}

static void close_fds_task(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    const struct file_queue *queue = context;
    for (int i = 0; i < queue->options.fd_count; i++)
        if (queue->options.fds[i] >= 0)
            close(queue->options.fds[i]);
}

static void start_thread(struct file_queue *queue)
{
    queue->has_started = true;
    queue->thread = queue->wakeup_fd >= 0 ? work_queue_start() : NULL;
    if (!queue->thread)
        return;
    queue->added = queue->progress.done = work_queue_add(queue->thread, unshare_fds, queue);
    while (!work_queue_wait(queue->thread, queue->added, POLL_INTERVAL))
        continue;
    if (queue->has_own_fds)
        close_fds_task(queue, NULL, 0);
}

static uint64_t leader_number(const struct file_queue *queue)
{
    return queue->options.leader ? queue->options.leader->added : 0;
}

static void submit(struct file_operation wanted, const void *data, size_t length)
{
    struct file_queue *queue = wanted.queue;
    if (!queue->has_started)
        start_thread(queue);
    struct file_operation *operation = xcalloc(1, sizeof *operation);
    *operation = wanted;
    operation->added_at = clock_now();
    operation->leader_number = leader_number(queue);
    buffer_append(&operation->data, data, length);
    wake_by(queue, operation->added_at + queue->options.limits.hung_after);
    pthread_mutex_lock(&queue->lock);
    queue->progress.bytes[operation->load] += sizeof *operation + length;
    if (operation->last && *operation->last)
        (*operation->last)->last = NULL;
    if (operation->last)
        *operation->last = operation;
    pthread_mutex_unlock(&queue->lock);
    queue->added++;
    if (queue->thread)
        work_queue_add(queue->thread, run_operation, operation);
    else
        run_operation(operation);
}

bool file_queue_has_room(struct file_queue *queue, enum file_load load)
{
    const struct file_queue_limits *limits = &queue->options.limits;
    struct file_queue_progress progress = progress_of(queue);
    bool is_hung = stalled_for(progress) >= limits->hung_after;
    return progress.bytes[load] < limits->max_bytes * (is_hung ? 1 : SLOW_DISK_ROOM_FACTOR);
}

void file_queue_add(struct file_queue *queue, file_task *task, void *context, const void *data,
                    size_t length)
{
    struct file_operation operation = {
        .queue = queue, .task = task, .context = context, .load = LOAD_RECORDS};
    submit(operation, data, length);
}

void file_queue_append(struct file_queue *queue, struct file_operation **last, file_task *task,
                       void *context, const void *data, size_t length)
{
    pthread_mutex_lock(&queue->lock);
    struct file_operation *operation = *last;
    bool joins = operation && operation->data.length + length < MAX_JOINED_BYTES &&
                 clock_now() - or_now(queue->progress.added_at) >= JOIN_AFTER;
    if (joins) {
        buffer_append(&operation->data, data, length);
        operation->leader_number = leader_number(queue);
        queue->progress.bytes[LOAD_OUTPUT] += length;
    }
    pthread_mutex_unlock(&queue->lock);
    if (!joins)
        submit((struct file_operation){.queue = queue,
                                       .task = task,
                                       .context = context,
                                       .load = LOAD_OUTPUT,
                                       .last = last},
               data, length);
}

void file_queue_split(struct file_queue *queue, struct file_operation **last)
{
    pthread_mutex_lock(&queue->lock);
    if (*last)
        (*last)->last = NULL;
    *last = NULL;
    pthread_mutex_unlock(&queue->lock);
}

void file_queue_report(struct file_queue *queue, const char *path, int reason)
{
    pthread_mutex_lock(&queue->lock);
    /* A full disk hits every file, and one warning is enough. */
    bool is_new = reason != queue->reason && !queue->failed_path;
    if (is_new) {
        queue->reason = reason;
        queue->failed_path = xstrdup(path);
    }
    pthread_mutex_unlock(&queue->lock);
    if (is_new)
        eventfd_write(queue->wakeup_fd, 1);
}

int file_queue_failures(struct file_queue *queue)
{
    return queue->failures;
}

/* A task's data. The path follows it, and then the text. */
struct file_creation {
    bool is_dir;
    bool truncate;
    mode_t mode;
};

static void create_task(void *context, const void *data, size_t length)
{
    (void)length;
    struct file_queue *queue = context;
    const struct file_creation *file = data;
    const char *path = (const char *)(file + 1);
    if (file->is_dir ? dir_make(path, file->mode)
                     : file_write(path, path + strlen(path) + 1, file->truncate, file->mode))
        return;
    file_queue_report(queue, path, errno);
    queue->failures++;
}

static void add_creation(struct file_queue *queue, struct file_creation file, const char *path,
                         const char *text)
{
    if (!file_queue_has_room(queue, LOAD_RECORDS)) {
        queue->failures++;
        return;
    }
    struct buffer data = {0};
    buffer_append(&data, &file, sizeof file);
    buffer_append(&data, path, strlen(path) + 1);
    buffer_add(&data, text);
    file_queue_add(queue, create_task, queue, data.data, data.length);
    buffer_free(&data);
}

void file_queue_write_file(struct file_queue *queue, const char *path, const char *text,
                           bool truncate, mode_t mode)
{
    add_creation(queue, (struct file_creation){.truncate = truncate, .mode = mode}, path, text);
}

void file_queue_make_dir(struct file_queue *queue, const char *path)
{
    add_creation(queue, (struct file_creation){.is_dir = true, .mode = 0777}, path, "");
}

bool file_queue_is_late(struct file_queue *queue)
{
    return clock_now() >= late_at(queue);
}

static void warn_of_failure(struct file_queue *queue)
{
    pthread_mutex_lock(&queue->lock);
    char *path = queue->failed_path;
    int reason = queue->reason;
    queue->failed_path = NULL;
    pthread_mutex_unlock(&queue->lock);
    if (path && queue->options.reports_to)
        file_queue_report(queue->options.reports_to, path, reason);
    else if (path)
        log_warning("cannot write %s: %s; training goes on, with gaps in its logs", path,
                    strerror(reason));
    free(path);
}

static void check_for_hang(struct file_queue *queue)
{
    const struct file_queue_options *options = &queue->options;
    struct file_queue_progress progress = progress_of(queue);
    bool is_hung = stalled_for(progress) >= options->limits.hung_after;
    if (options->name && is_hung && !queue->has_warned_of_hang)
        log_warning(
            "%s has not answered for %g s; training goes on, with gaps in its logs once %zu MiB "
            "are waiting",
            options->name, clock_seconds(options->limits.hung_after),
            options->limits.max_bytes >> 20);
    if (options->name && !is_hung && queue->has_warned_of_hang)
        log_info("%s answers again", options->name);
    queue->has_warned_of_hang = is_hung;
    if (is_hung)
        wake_after(queue, progress.done + 1);
    else if (progress.done < queue->added)
        wake_by(queue, or_now(progress.began_at) + options->limits.hung_after);
}

static void add_waiter(struct file_queue *queue, struct file_waiter *waiter)
{
    waiter->queue = queue;
    TAILQ_INSERT_TAIL(&queue->waiters, waiter, link);
    wake_after(queue, waiter->number);
    wake_by(queue, waiter->deadline);
}

void file_waiter_cancel(struct file_waiter *waiter)
{
    if (waiter->queue)
        TAILQ_REMOVE(&waiter->queue->waiters, waiter, link);
    waiter->queue = NULL;
}

static bool is_due(const struct file_waiter *waiter, uint64_t done)
{
    return done >= waiter->number || clock_now() >= waiter->deadline;
}

static void complete_waiter(struct file_queue *queue, struct file_waiter *waiter, uint64_t done)
{
    bool is_done = done >= waiter->number || waiter->ignores_result;
    struct file_queue *follower = queue->follower;
    if (is_done && waiter->awaits_follower && follower) {
        waiter->number = follower->added;
        waiter->deadline = clock_earlier(waiter->deadline, late_at(follower));
        waiter->ignores_result = true;
        if (!is_due(waiter, progress_of(follower).done)) {
            add_waiter(follower, waiter);
            return;
        }
    }
    waiter->callback(waiter->context, is_done);
}

/* A callback may cancel any other waiter, so the search begins anew after each. */
static void complete_due_waiters(struct file_queue *queue, bool all)
{
    uint64_t done = progress_of(queue).done;
    for (struct file_waiter *waiter = TAILQ_FIRST(&queue->waiters); waiter;) {
        if (!all && !is_due(waiter, done)) {
            waiter = TAILQ_NEXT(waiter, link);
            continue;
        }
        file_waiter_cancel(waiter);
        complete_waiter(queue, waiter, done);
        waiter = TAILQ_FIRST(&queue->waiters);
    }
}

static void on_wakeup(void *context)
{
    struct file_queue *queue = context;
    eventfd_read(queue->wakeup_fd, &(eventfd_t){0});
    queue->wakeup_at = NEVER;
    timer_set(queue->timer, NEVER);
    warn_of_failure(queue);
    check_for_hang(queue);
    complete_due_waiters(queue, false);
    for (struct file_waiter *waiter = TAILQ_FIRST(&queue->waiters); waiter;
         waiter = TAILQ_NEXT(waiter, link)) {
        wake_after(queue, waiter->number);
        wake_by(queue, waiter->deadline);
    }
}

void file_queue_flush(struct file_queue *queue, struct file_waiter *waiter)
{
    *waiter = (struct file_waiter){.callback = waiter->callback,
                                   .context = waiter->context,
                                   .number = queue->added,
                                   .deadline = late_at(queue),
                                   .awaits_follower = true};
    uint64_t done = progress_of(queue).done;
    if (is_due(waiter, done))
        complete_waiter(queue, waiter, done);
    else
        add_waiter(queue, waiter);
}

bool file_queue_throttle(struct file_queue *queue, struct file_waiter *waiter)
{
    const struct file_queue_limits *limits = &queue->options.limits;
    struct file_queue_progress progress = progress_of(queue);
    size_t bytes = progress.bytes[LOAD_OUTPUT];
    millis until = or_now(progress.began_at) +
                   (bytes < limits->max_bytes ? limits->throttle_time : limits->hung_after);
    if (bytes < limits->throttle_bytes || clock_now() >= until)
        return false;
    *waiter = (struct file_waiter){.callback = waiter->callback,
                                   .context = waiter->context,
                                   .number = (progress.done + queue->added + 1) / 2,
                                   .deadline = until};
    add_waiter(queue, waiter);
    return true;
}

bool file_queue_wait(struct file_queue *queue, millis timeout)
{
    bool is_done = wait_for_operation(queue, queue->added, clock_now() + timeout);
    warn_of_failure(queue);
    return is_done;
}

bool file_queue_drain(struct file_queue *queue)
{
    const struct file_queue_options *options = &queue->options;
    millis began = clock_now();
    while (queue->thread && !work_queue_wait(queue->thread, queue->added, POLL_INTERVAL)) {
        struct file_queue_progress progress = progress_of(queue);
        millis stalled = stalled_for(progress);
        size_t bytes_left = progress.bytes[LOAD_OUTPUT] + progress.bytes[LOAD_RECORDS];
        if (clock_later(stalled, clock_now() - began) < options->limits.late_after)
            continue;
        if (!options->should_give_up)
            return false;
        if (options->should_give_up(options->context, stalled)) {
            if (!queue->has_given_up)
                log_warning("giving up on %s; the last %zu KiB or so of its logs are lost",
                            options->name, (bytes_left + 1023) >> 10);
            queue->has_given_up = true;
            return false;
        }
        if (!queue->has_explained_wait)
            log_info("waiting for %s to take the rest of the logs (Ctrl-C gives them up)",
                     options->name);
        queue->has_explained_wait = true;
    }
    warn_of_failure(queue);
    return true;
}

bool file_is_regular(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

bool file_is_remote(int fd)
{
    static const unsigned local[] = {EXT4_SUPER_MAGIC, 0x58465342 /* XFS */, BTRFS_SUPER_MAGIC,
                                     TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
    struct statfs system;
    if (!file_is_regular(fd) || fstatfs(fd, &system) < 0)
        return false;
    for (size_t i = 0; i < COUNT_OF(local); i++)
        if ((unsigned)system.f_type == local[i])
            return false;
    return true;
}

struct file_queue *file_queue_open(uv_loop_t *loop, struct file_queue_options options)
{
    struct file_queue *queue = xcalloc(1, sizeof *queue);
    queue->options = options;
    queue->wakeup_at = NEVER;
    queue->timer = timer_new(loop, on_wakeup, queue);
    pthread_mutex_init(&queue->lock, NULL);
    TAILQ_INIT(&queue->waiters);
    if (options.leader)
        options.leader->follower = queue;
    queue->wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (queue->wakeup_fd >= 0)
        queue->watcher = io_watcher_new(loop, queue->wakeup_fd, UV_READABLE, on_wakeup, queue);
    if (options.fd_count > 0)
        start_thread(queue);
    return queue;
}

struct file_queue_options file_queue_options_of(const struct file_queue *queue)
{
    return queue->options;
}

bool file_queue_close(struct file_queue *queue)
{
    if (!queue)
        return true;
    complete_due_waiters(queue, true);
    if (queue->options.fd_count > 0)
        file_queue_add(queue, close_fds_task, queue, NULL, 0);
    bool is_done = wait_for_operation(queue, queue->added, NEVER);
    if (queue->options.reports_to)
        warn_of_failure(queue);
    if (queue->options.leader)
        queue->options.leader->follower = NULL;
    io_watcher_free(queue->watcher);
    timer_free(queue->timer);
    if (!is_done) {
        pthread_mutex_lock(&queue->lock);
        queue->is_abandoned = true;
        pthread_mutex_unlock(&queue->lock);
        return false;
    }
    work_queue_stop(queue->thread);
    if (queue->wakeup_fd >= 0)
        close(queue->wakeup_fd);
    pthread_mutex_destroy(&queue->lock);
    free(queue->failed_path);
    free(queue);
    return true;
}
