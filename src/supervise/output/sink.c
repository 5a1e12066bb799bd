#include "supervise/output/sink.h"

#include "base/files.h"
#include "base/thread.h"
#include "supervise/output/backlog.h"
#include "supervise/output/tail.h"

#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

enum {
    /* Small enough that a slow terminal is seen to move. */
    CHUNK_BYTES = 16 * 1024,
    /* The room that must appear within the write timeout for a console to count as keeping up. */
    MIN_PROGRESS_BYTES = 4 * CHUNK_BYTES,
};

struct sink {
    int fd;
    bool direct; /* it never blocks, and needs no thread */
    struct sink_limits limits;
    struct thread thread;

    pthread_mutex_t lock; /* guards all below */
    pthread_cond_t has_work;
    pthread_cond_t progressed;
    struct backlog backlog;
    size_t in_flight; /* bytes of `chunk` that the thread is writing */
    size_t written;
    struct tail dropped; /* since the last note */
    bool closing;
    char chunk[CHUNK_BYTES];
};

static bool never_blocks(int fd)
{
    struct stat status;
    return fstat(fd, &status) < 0 ||
           (S_ISCHR(status.st_mode) && status.st_rdev == makedev(1, 3) /* /dev/null */);
}

struct sink *sink_open(int fd, const char *spool_dir, struct sink_limits limits)
{
    struct sink *sink = xcalloc(1, sizeof *sink);
    sink->fd = fd;
    sink->direct = never_blocks(fd);
    sink->limits = limits;
    pthread_mutex_init(&sink->lock, NULL);
    pthread_cond_init(&sink->has_work, NULL);
    condition_init(&sink->progressed);
    backlog_init(&sink->backlog, limits.memory, spool_dir, limits.disk);
    return sink;
}

static void sink_free(struct sink *sink)
{
    backlog_free(&sink->backlog);
    tail_free(&sink->dropped);
    pthread_cond_destroy(&sink->progressed);
    pthread_cond_destroy(&sink->has_work);
    pthread_mutex_destroy(&sink->lock);
    free(sink);
}

/* Once the console has caught up, it gets a note of how much was dropped, and the last lines of
 * that, since they may be the failure report. */
static void queue_drop_notice(struct sink *sink)
{
    if (sink->dropped.total == 0 || backlog_length(&sink->backlog) > 0)
        return;
    struct arena arena = {0};
    const char *last = tail_text(&sink->dropped, &arena);
    last += strcspn(last, "\n");
    last += *last == '\n';
    const char *note =
        arena_printf(&arena, "\nlongboat: the console fell behind and missed %zu bytes\n%s",
                     sink->dropped.total - strlen(last), last);
    backlog_push(&sink->backlog, note, strlen(note));
    tail_free(&sink->dropped);
    arena_free(&arena);
}

static size_t pop_chunk(struct sink *sink, char chunk[CHUNK_BYTES])
{
    queue_drop_notice(sink);
    return backlog_pop(&sink->backlog, chunk, CHUNK_BYTES);
}

static void *write_backlog(void *argument)
{
    struct sink *sink = argument;
    pthread_mutex_lock(&sink->lock);
    while (!sink->closing) {
        size_t length = sink->in_flight = pop_chunk(sink, sink->chunk);
        pthread_cond_signal(&sink->progressed);
        if (length == 0) {
            pthread_cond_wait(&sink->has_work, &sink->lock);
            continue;
        }
        pthread_mutex_unlock(&sink->lock);
        write_all(sink->fd, sink->chunk, length); /* a closed console discards it */
        pthread_mutex_lock(&sink->lock);
        sink->written += length;
    }
    pthread_mutex_unlock(&sink->lock);
    return NULL;
}

static bool is_drained(const struct sink *sink)
{
    return sink->in_flight == 0 && sink->dropped.total == 0 && backlog_length(&sink->backlog) == 0;
}

/* Waits until the sink is drained or has written `enough` more bytes. False if time ran out. */
static bool wait_for_progress(struct sink *sink, size_t enough, millis timeout)
{
    struct timespec deadline = clock_after(CLOCK_MONOTONIC, timeout);
    size_t before = sink->written;
    while (!is_drained(sink) && sink->written - before < enough)
        if (pthread_cond_timedwait(&sink->progressed, &sink->lock, &deadline) != 0)
            return false;
    return true;
}

static void enqueue(struct sink *sink, const char *data, size_t length)
{
    while (sink->dropped.total == 0) {
        size_t pushed = backlog_push(&sink->backlog, data, length);
        data += pushed;
        length -= pushed;
        pthread_cond_signal(&sink->has_work);
        if (length == 0 || !wait_for_progress(sink, MIN_PROGRESS_BYTES, sink->limits.write_timeout))
            break;
    }
    if (length > 0)
        tail_add(&sink->dropped, data, length);
}

void sink_write(struct sink *sink, const char *data, size_t length)
{
    if (!sink->direct && !sink->thread.is_running)
        sink->direct = !thread_start(&sink->thread, write_backlog, sink);
    if (sink->direct) {
        write_all(sink->fd, data, length);
        return;
    }
    pthread_mutex_lock(&sink->lock);
    enqueue(sink, data, length);
    pthread_mutex_unlock(&sink->lock);
}

enum sink_state sink_wait(struct sink *sink, millis timeout)
{
    pthread_mutex_lock(&sink->lock);
    size_t before = sink->written;
    wait_for_progress(sink, SIZE_MAX, timeout);
    enum sink_state state = is_drained(sink)         ? SINK_DRAINED
                            : sink->written > before ? SINK_MOVING
                                                     : SINK_STALLED;
    pthread_mutex_unlock(&sink->lock);
    return state;
}

/* The chunk in flight is saved whole, though the console may have taken the start of it. */
static size_t pass_leftovers(struct sink *sink, sink_leftover_callback *on_leftover, void *context)
{
    size_t saved = sink->in_flight;
    on_leftover(context, sink->chunk, sink->in_flight);
    char chunk[CHUNK_BYTES];
    for (size_t length; (length = pop_chunk(sink, chunk)) > 0; saved += length)
        on_leftover(context, chunk, length);
    return saved;
}

size_t sink_close(struct sink *sink, sink_leftover_callback *on_leftover, void *context)
{
    pthread_mutex_lock(&sink->lock);
    bool stuck = !is_drained(sink);
    size_t saved = stuck ? pass_leftovers(sink, on_leftover, context) : 0;
    sink->closing = true;
    pthread_cond_signal(&sink->has_work);
    pthread_mutex_unlock(&sink->lock);
    if (thread_stop_within(&sink->thread, stuck ? 0 : NEVER))
        sink_free(sink);
    return saved;
}
