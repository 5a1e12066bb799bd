#include "observe/logfile.h"

#include "base/buffer.h"
#include "base/files.h"
#include "observe/log_segments.h"

#include <errno.h>
#include <libgen.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    MAX_JOINED_CHUNK_BYTES = 64 * 1024,
};

/* Unwritten output of a rotating log. It lies within one segment. */
struct log_chunk {
    TAILQ_ENTRY(log_chunk) link;
    int64_t offset;
    struct buffer data;
};

struct logfile {
    struct file_queue *queue;
    char *path;
    mode_t mode;
    bool is_adopted;
    int64_t segment_size; /* 0 for a plain log */
    atomic_int references;

    /* Used by the loop's thread. */
    struct file_operation *last_write;
    bool has_operations;
    size_t dropped;     /* for lack of room, since the last write that was queued */
    int64_t queued_end; /* of a rotating log */

    /* Used by the queue's thread. */
    int fd;
    bool truncate;
    size_t lost;           /* since the last write that worked */
    int64_t segment_start; /* of the segment that `fd` is open on */

    pthread_mutex_t lock; /* guards all below */
    struct log_state state;
    TAILQ_HEAD(log_chunks, log_chunk) chunks; /* oldest first */
    bool is_flush_queued;
};

static struct logfile *logfile_new(struct file_queue *queue, const char *path, int fd)
{
    struct logfile *log = xcalloc(1, sizeof *log);
    *log = (struct logfile){
        .queue = queue, .path = xstrdup(path), .is_adopted = fd >= 0, .references = 1, .fd = fd};
    pthread_mutex_init(&log->lock, NULL);
    TAILQ_INIT(&log->chunks);
    return log;
}

static void mark_gaps(struct logfile *log)
{
    pthread_mutex_lock(&log->lock);
    log->state.has_gaps = true;
    pthread_mutex_unlock(&log->lock);
}

/* ---- Plain logs ---- */

static void report_loss(struct logfile *log, size_t length)
{
    file_queue_report(log->queue, log->path, errno);
    log->lost += length;
    mark_gaps(log);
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
    if (end - (off_t)written < log->state.end)
        log->state.truncated += log->state.end - (end - (off_t)written);
    log->state.end = end;
    pthread_mutex_unlock(&log->lock);
    errno = reason;
    return written;
}

/* Opens the file if need be, and writes the note about lost output if there is any. Each write
 * tries again, since room may have been made on the disk. */
static bool prepare_append(struct logfile *log)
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
    size_t written = prepare_append(log) ? append(log, data, length) : 0;
    if (written < length)
        report_loss(log, length - written);
}

static void open_task(void *log, const void *data, size_t length)
{
    (void)data, (void)length;
    if (!ensure_open(log))
        report_loss(log, 0);
}

static void count_dropped_task(void *context, const void *dropped, size_t length)
{
    (void)length;
    struct logfile *log = context;
    log->lost += *(const size_t *)dropped;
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

static void queue_dropped_count(struct logfile *log)
{
    if (log->dropped == 0)
        return;
    file_queue_split(log->queue, &log->last_write);
    file_queue_add(log->queue, count_dropped_task, log, &log->dropped, sizeof log->dropped);
    log->dropped = 0;
}

static void write_plain(struct logfile *log, const char *data, size_t length)
{
    if (!file_queue_has_room(log->queue, LOAD_OUTPUT)) {
        log->dropped += length;
        mark_gaps(log);
        return;
    }
    queue_dropped_count(log);
    log->has_operations = true;
    file_queue_append(log->queue, &log->last_write, write_task, log, data, length);
}

/* ---- Rotating logs ---- */

static void chunk_free(struct log_chunk *chunk)
{
    buffer_free(&chunk->data);
    free(chunk);
}

/* With the lock held. */
static void drop_chunks_before(struct logfile *log, int64_t offset)
{
    struct log_chunk *chunk = TAILQ_FIRST(&log->chunks);
    while (chunk && chunk->offset < offset) {
        struct log_chunk *next = TAILQ_NEXT(chunk, link);
        TAILQ_REMOVE(&log->chunks, chunk, link);
        chunk_free(chunk);
        chunk = next;
    }
}

/* An empty chunk only creates its segment. */
static bool write_chunk(struct logfile *log, const struct log_chunk *chunk)
{
    int64_t within = chunk->offset % log->segment_size;
    if (log->fd < 0 || log->segment_start != chunk->offset - within) {
        if (log->fd >= 0)
            close(log->fd);
        log->segment_start = chunk->offset - within;
        log->fd = log_segment_open(log->path, log->segment_start, log->segment_size);
    }
    size_t length = chunk->data.length;
    if (log->fd >= 0 && lseek(log->fd, within, SEEK_SET) >= 0 &&
        write_all(log->fd, chunk->data.data, length) == length)
        return true;
    file_queue_report(log->queue, log->path, errno);
    return false;
}

/* Stops at the chunk that was last when it began, so that a flood cannot starve other logs. A chunk
 * that cannot be written is put back for the next flush. */
static void flush_task(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct logfile *log = context;
    pthread_mutex_lock(&log->lock);
    log->is_flush_queued = false;
    struct log_chunk *chunk = TAILQ_LAST(&log->chunks, log_chunks);
    int64_t last_offset = chunk ? chunk->offset : -1;
    while ((chunk = TAILQ_FIRST(&log->chunks)) && chunk->offset <= last_offset) {
        TAILQ_REMOVE(&log->chunks, chunk, link);
        pthread_mutex_unlock(&log->lock);
        bool ok = write_chunk(log, chunk);
        pthread_mutex_lock(&log->lock);
        log->state.has_gaps = !ok;
        if (!ok) {
            TAILQ_INSERT_HEAD(&log->chunks, chunk, link);
            break;
        }
        log->state.is_regular = true;
        log->state.end = chunk->offset + (int64_t)chunk->data.length;
        chunk_free(chunk);
    }
    pthread_mutex_unlock(&log->lock);
}

/* With the lock held. `data` must fit in the current segment. */
static void add_chunk(struct logfile *log, const char *data, size_t length)
{
    struct log_chunk *chunk = TAILQ_LAST(&log->chunks, log_chunks);
    if (!chunk || chunk->offset / log->segment_size != log->queued_end / log->segment_size ||
        chunk->data.length + length > MAX_JOINED_CHUNK_BYTES) {
        chunk = xcalloc(1, sizeof *chunk);
        chunk->offset = log->queued_end;
        TAILQ_INSERT_TAIL(&log->chunks, chunk, link);
    }
    buffer_append(&chunk->data, data, length);
    log->queued_end += (int64_t)length;
}

static void write_rotating(struct logfile *log, const char *data, size_t length)
{
    int64_t size = log->segment_size;
    bool has_room = file_queue_has_room(log->queue, LOAD_RECORDS);
    pthread_mutex_lock(&log->lock);
    do {
        size_t room = (size_t)(size - log->queued_end % size);
        size_t part = length < room ? length : room;
        add_chunk(log, data, part);
        data += part;
        length -= part;
    } while (length > 0);
    int64_t newest_segment = (log->queued_end - 1) / size;
    drop_chunks_before(log, (newest_segment - 1) * size);
    bool needs_flush = has_room && !log->is_flush_queued;
    log->is_flush_queued |= needs_flush;
    pthread_mutex_unlock(&log->lock);
    log->has_operations |= needs_flush;
    if (needs_flush)
        file_queue_add(log->queue, flush_task, log, NULL, 0);
}

struct logfile *logfile_open_rotating(struct file_queue *queue, const char *path,
                                      int64_t segment_size, const struct logfile *previous)
{
    struct logfile *log = logfile_new(queue, path, -1);
    log->segment_size = segment_size;
    log->queued_end = log->state.start = log->state.end = previous ? previous->queued_end : 0;
    return log;
}

void logfile_create(struct logfile *log)
{
    if (log && log->queued_end == 0 && !log->has_operations)
        write_rotating(log, "", 0);
}

int64_t logfile_kept_bytes(const struct logfile *log)
{
    if (!log)
        return 0;
    return log->queued_end < 2 * log->segment_size ? log->queued_end : 2 * log->segment_size;
}

static void remove_task(void *context, const void *path, size_t length)
{
    (void)context, (void)length;
    log_segments_remove(path);
}

void logfile_remove(struct logfile *log)
{
    if (!log)
        return;
    pthread_mutex_lock(&log->lock);
    drop_chunks_before(log, INT64_MAX);
    pthread_mutex_unlock(&log->lock);
    if (log->has_operations || file_queue_has_room(log->queue, LOAD_RECORDS))
        file_queue_add(log->queue, remove_task, NULL, log->path, strlen(log->path));
}

/* ---- Both kinds ---- */

void logfile_write(struct logfile *log, const char *data, size_t length)
{
    if (!log || length == 0)
        return;
    if (log->segment_size)
        write_rotating(log, data, length);
    else
        write_plain(log, data, length);
}

bool logfile_throttle(struct logfile *log, struct file_waiter *waiter)
{
    if (!log || log->segment_size)
        return false;
    return file_queue_throttle(log->queue, waiter);
}

static void finish_close(struct logfile *log)
{
    pthread_mutex_lock(&log->lock);
    log->state.is_closed = true;
    drop_chunks_before(log, INT64_MAX);
    pthread_mutex_unlock(&log->lock);
    logfile_release(log);
}

static void close_task(void *context, const void *data, size_t length)
{
    struct logfile *log = context;
    if (log->segment_size)
        flush_task(log, data, length);
    else if (log->lost > 0)
        prepare_append(log);
    /* NFS may report a full disk only now. */
    if (log->fd >= 0 && !log->is_adopted && close(log->fd) < 0)
        report_loss(log, 0);
    finish_close(log);
}

void logfile_close(struct logfile *log)
{
    if (log && log->has_operations) {
        queue_dropped_count(log);
        file_queue_add(log->queue, close_task, log, NULL, 0);
    } else if (log) {
        finish_close(log);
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
