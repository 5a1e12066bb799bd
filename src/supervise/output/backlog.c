#include "supervise/output/backlog.h"

#include "base/alloc.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static size_t ring_end(const struct backlog_ring *ring)
{
    return (ring->start + ring->length) % ring->capacity;
}

/* Both stop where the ring wraps. */
static size_t ring_writable(const struct backlog_ring *ring)
{
    return smaller(ring->capacity - ring->length, ring->capacity - ring_end(ring));
}

static size_t ring_readable(const struct backlog_ring *ring)
{
    return smaller(ring->length, ring->capacity - ring->start);
}

/* An empty ring starts over, so that a console that keeps up touches few pages. */
static void ring_drop(struct backlog_ring *ring, size_t length)
{
    ring->length -= length;
    ring->start = ring->length ? (ring->start + length) % ring->capacity : 0;
}

void backlog_init(struct backlog *backlog, size_t memory_limit, const char *dir, size_t disk_limit)
{
    *backlog = (struct backlog){.in_memory.capacity = memory_limit,
                                .dir = dir,
                                .spool_fd = -1,
                                .on_disk.capacity = disk_limit};
}

void backlog_free(struct backlog *backlog)
{
    free(backlog->memory);
    if (backlog->spool_fd >= 0)
        close(backlog->spool_fd);
}

static size_t push_to_memory(struct backlog *backlog, const char *data, size_t length)
{
    struct backlog_ring *ring = &backlog->in_memory;
    if (!backlog->memory)
        backlog->memory = xrealloc(NULL, ring->capacity);
    length = smaller(length, ring_writable(ring));
    memcpy(backlog->memory + ring_end(ring), data, length);
    ring->length += length;
    return length;
}

static int open_spool(const char *dir)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/spool-XXXXXX", dir);
    int fd = mkostemp(path, O_CLOEXEC);
    if (fd >= 0)
        unlink(path);
    return fd;
}

static size_t push_to_disk(struct backlog *backlog, const char *data, size_t length)
{
    struct backlog_ring *ring = &backlog->on_disk;
    if (backlog->spool_fd < 0 && backlog->dir)
        backlog->spool_fd = open_spool(backlog->dir);
    ssize_t written = pwrite(backlog->spool_fd, data, smaller(length, ring_writable(ring)),
                             (off_t)ring_end(ring));
    if (written <= 0)
        return 0;
    ring->length += (size_t)written;
    return (size_t)written;
}

size_t backlog_push(struct backlog *backlog, const char *data, size_t length)
{
    size_t done = 0;
    for (size_t step = 1; done < length && step > 0; done += step) {
        /* What is on disk is newer than what is in memory, and must stay so. */
        step = backlog->on_disk.length ? 0 : push_to_memory(backlog, data + done, length - done);
        if (step == 0)
            step = push_to_disk(backlog, data + done, length - done);
    }
    return done;
}

static size_t pop_from_disk(struct backlog *backlog, char *data, size_t size)
{
    struct backlog_ring *ring = &backlog->on_disk;
    ssize_t length =
        pread(backlog->spool_fd, data, smaller(size, ring_readable(ring)), (off_t)ring->start);
    ring_drop(ring, length > 0 ? (size_t)length : ring->length);
    if (ring->length == 0) { /* gives the space back */
        close(backlog->spool_fd);
        backlog->spool_fd = -1;
    }
    return length > 0 ? (size_t)length : 0;
}

size_t backlog_pop(struct backlog *backlog, char *data, size_t size)
{
    struct backlog_ring *ring = &backlog->in_memory;
    if (ring->length == 0)
        return backlog->on_disk.length && size ? pop_from_disk(backlog, data, size) : 0;
    size = smaller(size, ring_readable(ring));
    memcpy(data, backlog->memory + ring->start, size);
    ring_drop(ring, size);
    return size;
}
