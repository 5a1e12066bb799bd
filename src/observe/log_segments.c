#include "observe/log_segments.h"

#include "base/alloc.h"
#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define READ_FLAGS (O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
#define MAX_OFFSET (INT64_MAX / 8)

struct log_segment {
    int64_t from, to;
};

static const char *segment_path(struct arena *arena, const char *path, struct log_segment segment)
{
    return arena_printf(arena, "%s.%lld-%lld", path, (long long)segment.from,
                        (long long)segment.to);
}

static struct log_segment segment_before(struct log_segment segment)
{
    return (struct log_segment){.from = 2 * segment.from - segment.to, .to = segment.from};
}

static const char *offsets_path(struct arena *arena, const char *path)
{
    return arena_printf(arena, "%s.offsets", path);
}

/* False, with `newest` unchanged, if the log has not been rotated. */
static bool read_offsets(struct arena *arena, const char *path, struct log_segment *newest)
{
    char *text = file_read(arena, offsets_path(arena, path), 64);
    if (!text)
        return false;
    int64_t from = strtoll(text, &text, 10);
    int64_t to = *text == '-' ? strtoll(text + 1, &text, 10) : 0;
    if (*text != '\n' || from < 0 || to <= from || to >= MAX_OFFSET)
        return false;
    *newest = (struct log_segment){.from = from, .to = to};
    return true;
}

/* ---- Writing ---- */

static bool write_offsets(struct arena *arena, const char *path, struct log_segment newest)
{
    const char *text =
        arena_printf(arena, "%lld-%lld\n", (long long)newest.from, (long long)newest.to);
    return file_replace(offsets_path(arena, path), text, strlen(text), 0600, FILE_UNSYNCED);
}

/* Can be repeated after a failure. `next` is further ahead than the successor of `newest` if the
 * writer has skipped output. */
static bool rotate(struct arena *arena, const char *path, struct log_segment newest,
                   struct log_segment next)
{
    const char *full_path = segment_path(arena, path, newest);
    if (newest.from > 0)
        unlink(segment_path(arena, path, segment_before(newest)));
    else if (!write_offsets(arena, path, newest))
        return false;
    if (rename(path, full_path) < 0 && errno != ENOENT)
        return false;
    if (!write_offsets(arena, path, next))
        return false;
    if (newest.to < next.from)
        unlink(full_path);
    return true;
}

static int open_for_writing(struct arena *arena, const char *path, int64_t from, int64_t size)
{
    struct log_segment newest = {.to = size};
    if (from > 0)
        read_offsets(arena, path, &newest);
    if (from > newest.from && !rotate(arena, path, newest, (struct log_segment){from, from + size}))
        return -1;
    return open(path, O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NOFOLLOW, 0600);
}

int log_segment_open(const char *path, int64_t from, int64_t segment_size)
{
    struct arena arena = {0};
    int fd = open_for_writing(&arena, path, from, segment_size);
    if (fd < 0 && errno == ENOENT && dir_make(dirname(arena_strdup(&arena, path)), 0700))
        fd = open_for_writing(&arena, path, from, segment_size);
    arena_free(&arena);
    return fd;
}

void log_segments_remove(const char *path)
{
    struct arena arena = {0};
    struct log_segment newest;
    unlink(path);
    if (read_offsets(&arena, path, &newest)) {
        unlink(segment_path(&arena, path, segment_before(newest)));
        unlink(segment_path(&arena, path, newest));
        unlink(offsets_path(&arena, path));
    }
    arena_free(&arena);
}

/* ---- Reading ---- */

/* A log that has not been rotated is one segment without an end. In the middle of a rotation the
 * newest segment has been renamed already, or has no file yet. */
static int open_newest(struct arena *arena, const char *path, struct log_segment *newest)
{
    *newest = (struct log_segment){.to = MAX_OFFSET};
    for (;;) {
        struct log_segment expected = *newest;
        int fd = open(path, READ_FLAGS);
        if (fd < 0 && expected.to < MAX_OFFSET)
            fd = open(segment_path(arena, path, expected), READ_FLAGS);
        if (!read_offsets(arena, path, newest) || newest->to == expected.to)
            return fd;
        if (fd >= 0)
            close(fd);
    }
}

int64_t log_end_offset(const char *path)
{
    struct arena arena = {0};
    struct log_segment newest;
    struct stat status;
    int fd = open_newest(&arena, path, &newest);
    arena_free(&arena);
    if (fd < 0)
        return newest.from > 0 ? newest.from : -1;
    bool is_regular = fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
    close(fd);
    return is_regular ? newest.from + status.st_size : -1;
}

/* Its offsets count from the start of the log. */
struct segment_cursor {
    int64_t from, to; /* what is wanted; `from` advances past bytes that are gone */
    char *out;
    int64_t length; /* read so far */
};

/* Closes `fd`. Call it for the older segment first. */
static void read_segment(struct segment_cursor *cursor, int fd, struct log_segment segment,
                         ino_t inode)
{
    if (cursor->length == 0 && cursor->from < cursor->to && cursor->from < segment.from)
        cursor->from = segment.from;
    if (fd < 0)
        return;
    struct stat status;
    int64_t at = cursor->from + cursor->length;
    int64_t end = cursor->to < segment.to ? cursor->to : segment.to;
    if (at >= segment.from && at < end && fstat(fd, &status) == 0 &&
        (!inode || status.st_ino == inode)) {
        ssize_t length =
            pread(fd, cursor->out + cursor->length, (size_t)(end - at), at - segment.from);
        cursor->length += length > 0 ? length : 0;
    }
    close(fd);
}

size_t log_range_read(const struct log_range *range, int64_t *offset, char *out, size_t length)
{
    int64_t from = range->start + *offset, to = from + (int64_t)length;
    int64_t end = range->start + range->size;
    if (from >= end)
        return 0;
    struct segment_cursor cursor = {.from = from, .to = to < end ? to : end};
    cursor.out = out;
    struct log_segment newest;
    struct arena arena = {0};
    int fd = open_newest(&arena, range->path, &newest);
    if (newest.from > 0 && from < newest.from) {
        struct log_segment older = segment_before(newest);
        int older_fd = open(segment_path(&arena, range->path, older), READ_FLAGS);
        read_segment(&cursor, older_fd, older, range->inode);
    }
    arena_free(&arena);
    read_segment(&cursor, fd, newest, range->inode);
    /* A file that is missing or too short has lost the rest as well. */
    bool is_rest_gone = cursor.from > end || (cursor.length == 0 && cursor.from < cursor.to);
    *offset = is_rest_gone ? range->size : cursor.from - range->start;
    return (size_t)cursor.length;
}
