/* A bounded queue of bytes that a console has yet to take: first in memory, then on disk. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct ring {
    size_t capacity;
    size_t start;
    size_t length;
};

struct backlog {
    char *memory;
    struct ring in_memory;
    const char *dir; /* for the spool file, which has no name; NULL for none */
    int spool;
    struct ring on_disk;
};

void backlog_init(struct backlog *backlog, size_t memory_limit, const char *dir, size_t disk_limit);
void backlog_free(struct backlog *backlog);

/* Returns how much of `data` there was room for. */
size_t backlog_push(struct backlog *backlog, const char *data, size_t length);

/* Moves up to `size` of the oldest bytes to `data`, and returns how many. */
size_t backlog_take(struct backlog *backlog, char *data, size_t size);

static inline size_t backlog_length(const struct backlog *backlog)
{
    return backlog->in_memory.length + backlog->on_disk.length;
}
