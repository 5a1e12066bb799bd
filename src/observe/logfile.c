#include "observe/logfile.h"

#include "base/files.h"
#include "base/thread.h"

#include <errno.h>
#include <libgen.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

struct logfile {
    struct file_queue *queue;
    char *path;
    mode_t mode;
    bool is_adopted;
    atomic_int references;

    /* The loop's. */
    struct file_operation *last_write;
    bool has_operations;
    size_t dropped; /* for lack of room, since the last write that was queued */

    /* The queue's. */
    int fd;
    bool truncate;
    size_t lost; /* since the last write that worked */

    pthread_mutex_t lock;
    struct log_state state;
};

static void note_gap(struct logfile *log)
{
    pthread_mutex_lock(&log->lock);
    log->state.has_gaps = true;
    pthread_mutex_unlock(&log->lock);
}

static void give_up(struct logfile *log, size_t length)
{
    file_queue_report(log->queue, log->path, errno);
    log->lost += length;
    note_gap(log);
}

static bool ensure_open(struct logfile *log)
{
    if (log->fd >= 0)
        return true;
    log->fd = file_open_log(log->path, log->truncate, log->mode);
    if (log->fd < 0 && errno == ENOENT) { /* the queue may have had no room to make its directory */
        char *copy = xstrdup(log->path);
        if (dir_make(dirname(copy), 0700))
            log->fd = file_open_log(log->path, log->truncate, log->mode);
        free(copy);
    }
    struct stat status;
    if (log->fd < 0 || fstat(log->fd, &status) < 0 || !S_ISREG(status.st_mode))
        return log->fd >= 0;
    pthread_mutex_lock(&log->lock);
    log->state.is_regular = true;
    log->state.inode = status.st_ino;
    log->state.start = log->state.end = status.st_size;
    pthread_mutex_unlock(&log->lock);
    return true;
}

static size_t append(struct logfile *log, const char *data, size_t length)
{
    size_t written = write_all(log->fd, data, length);
    if (written == 0 || log->is_adopted)
        return written;
    int reason = errno;
    off_t end = lseek(log->fd, 0, SEEK_CUR); /* others may append to it too */
    pthread_mutex_lock(&log->lock);
    log->state.end = end;
    pthread_mutex_unlock(&log->lock);
    errno = reason;
    return written;
}

/* Tries to carry on after trouble, since room may have been made. */
static bool mark_gap(struct logfile *log)
{
    if (!ensure_open(log))
        return false;
    if (log->lost == 0)
        return true;
    char note[96];
    size_t length = (size_t)snprintf(
        note, sizeof note, "\nlongboat: %zu bytes could not be written here\n", log->lost);
    if (append(log, note, length) < length)
        return false;
    log->lost = 0;
    return true;
}

static void write_task(void *context, const void *data, size_t length)
{
    struct logfile *log = context;
    size_t written = mark_gap(log) ? append(log, data, length) : 0;
    if (written < length)
        give_up(log, length - written);
}

static void open_task(void *log, const void *data, size_t length)
{
    (void)data, (void)length;
    if (!ensure_open(log))
        give_up(log, 0);
}

static void count_dropped_task(void *context, const void *dropped, size_t length)
{
    (void)length;
    struct logfile *log = context;
    log->lost += *(const size_t *)dropped;
}

static void finish(struct logfile *log)
{
    pthread_mutex_lock(&log->lock);
    log->state.is_closed = true;
    pthread_mutex_unlock(&log->lock);
    logfile_release(log);
}

static void close_task(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct logfile *log = context;
    if (log->lost > 0)
        mark_gap(log);
    /* NFS may report a full disk only now. */
    if (log->fd >= 0 && !log->is_adopted && close(log->fd) < 0)
        give_up(log, 0);
    finish(log);
}

static struct logfile *logfile_new(struct file_queue *queue, const char *path, int fd)
{
    struct logfile *log = xcalloc(1, sizeof *log);
    *log = (struct logfile){
        .queue = queue, .path = xstrdup(path), .is_adopted = fd >= 0, .references = 1, .fd = fd};
    pthread_mutex_init(&log->lock, NULL);
    return log;
}

struct logfile *logfile_open(struct file_queue *queue, const char *path, bool truncate, mode_t mode)
{
    if (!path)
        return NULL;
    struct logfile *log = logfile_new(queue, path, -1);
    log->truncate = truncate;
    log->mode = mode;
    log->has_operations = file_queue_has_room(queue, LOAD_RECORDS);
    if (log->has_operations)
        file_queue_add(queue, open_task, log, NULL, 0);
    return log;
}

struct logfile *logfile_adopt(struct file_queue *queue, const char *name, int fd)
{
    return logfile_new(queue, name, fd);
}

static void pass_on_dropped(struct logfile *log)
{
    if (log->dropped == 0)
        return;
    file_queue_split(log->queue, &log->last_write);
    file_queue_add(log->queue, count_dropped_task, log, &log->dropped, sizeof log->dropped);
    log->dropped = 0;
}

void logfile_write(struct logfile *log, const char *data, size_t length)
{
    if (!log || length == 0)
        return;
    if (!file_queue_has_room(log->queue, LOAD_OUTPUT)) {
        log->dropped += length;
        note_gap(log);
        return;
    }
    pass_on_dropped(log);
    log->has_operations = true;
    file_queue_append(log->queue, &log->last_write, write_task, log, data, length);
}

bool logfile_throttle(struct logfile *log, struct file_waiter *waiter)
{
    return log && file_queue_throttle(log->queue, waiter);
}

void logfile_close(struct logfile *log)
{
    if (log && log->has_operations) {
        pass_on_dropped(log);
        file_queue_add(log->queue, close_task, log, NULL, 0);
    } else if (log) {
        finish(log);
    }
}

struct logfile *logfile_retain(struct logfile *log)
{
    if (log)
        log->references++;
    return log;
}

void logfile_release(struct logfile *log)
{
    if (!log || --log->references > 0)
        return;
    pthread_mutex_destroy(&log->lock);
    free(log->path);
    free(log);
}

const char *logfile_path(const struct logfile *log)
{
    return log ? log->path : NULL;
}

struct log_state logfile_state(struct logfile *log)
{
    if (!log)
        return (struct log_state){0};
    pthread_mutex_lock(&log->lock);
    struct log_state state = log->state;
    pthread_mutex_unlock(&log->lock);
    return state;
}
