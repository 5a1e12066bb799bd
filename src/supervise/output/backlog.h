/* A bounded FIFO of the bytes that a console has yet to take: a ring buffer in memory, which
 * overflows into a ring buffer in an unlinked file. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct backlog_ring {
    size_t capacity;
    size_t start;
    size_t length;
};

struct backlog {
    char *memory;
    struct backlog_ring in_memory;
    const char *dir; /* for the spool file, which has no name; NULL for none */
    int spool_fd;
    struct backlog_ring on_disk;
};

void backlog_init(struct backlog *backlog, size_t memory_limit, const char *dir, size_t disk_limit);
void backlog_free(struct backlog *backlog);

/* Returns how much of `data` there was room for. */
size_t backlog_push(struct backlog *backlog, const char *data, size_t length);

/* Moves up to `size` of the oldest bytes to `data`, and returns how many. */
size_t backlog_pop(struct backlog *backlog, char *data, size_t size);

static inline size_t backlog_length(const struct backlog *backlog)
{
    return backlog->in_memory.length + backlog->on_disk.length;
}
