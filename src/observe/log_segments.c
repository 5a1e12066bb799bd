#include "observe/log_segments.h"

#include "base/alloc.h"
#include "base/files.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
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

static const char *base_name(const char *path)
{
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* False if the log has not been rotated. A link that the user made leads to no segment. */
static bool find_newest(const char *path, struct log_segment *newest)
{
    char target[NAME_MAX + 1] = "";
    const char *name = base_name(path);
    size_t length = strlen(name);
    if (readlink(path, target, NAME_MAX) < 0 || strncmp(target, name, length) != 0 ||
        target[length] != '.')
        return false;
    char *end;
    int64_t from = strtoll(target + length + 1, &end, 10);
    int64_t to = *end == '-' ? strtoll(end + 1, &end, 10) : 0;
    if (*end || from <= 0 || to <= from || to > MAX_OFFSET)
        return false;
    *newest = (struct log_segment){.from = from, .to = to};
    return true;
}

/* ---- Writing ---- */

static int create(struct arena *arena, const char *path)
{
    int flags = O_WRONLY | O_CREAT | O_CLOEXEC | O_NOCTTY | O_NOFOLLOW;
    int fd = open(path, flags, 0600);
    if (fd < 0 && errno == ENOENT && dir_make(dirname(arena_strdup(arena, path)), 0700))
        fd = open(path, flags, 0600);
    return fd;
}

/* The link is replaced by a rename, so that the log's name never leads nowhere. */
static bool link_to_segment(struct arena *arena, const char *path, struct log_segment segment)
{
    const char *temporary = arena_printf(arena, "%s.new", path);
    unlink(temporary);
    if (symlink(base_name(segment_path(arena, path, segment)), temporary) < 0)
        return false;
    return rename(temporary, path) == 0;
}

/* `next` is further ahead than the successor of `newest` if the writer has skipped output. */
static int rotate(struct arena *arena, const char *path, struct log_segment newest,
                  struct log_segment next)
{
    const char *newest_path = segment_path(arena, path, newest);
    if (newest.from > 0)
        unlink(segment_path(arena, path, segment_before(newest)));
    else if (link(path, newest_path) < 0 && errno != EEXIST && errno != ENOENT)
        return -1;
    const char *next_path = segment_path(arena, path, next);
    int fd = create(arena, next_path);
    if (fd < 0)
        return -1;
    if (!link_to_segment(arena, path, next)) {
        int reason = errno;
        close(fd);
        unlink(next_path);
        errno = reason;
        return -1;
    }
    if (newest.to < next.from)
        unlink(newest_path);
    return fd;
}

int log_segment_open(const char *path, int64_t from, int64_t segment_size)
{
    struct arena arena = {0};
    struct log_segment wanted = {.from = from, .to = from + segment_size};
    struct log_segment newest = {.to = segment_size};
    bool is_rotated = find_newest(path, &newest);
    int fd = from > newest.from
                 ? rotate(&arena, path, newest, wanted)
                 : create(&arena, is_rotated ? segment_path(&arena, path, wanted) : path);
    arena_free(&arena);
    return fd;
}

void log_segments_remove(const char *path)
{
    struct arena arena = {0};
    struct log_segment newest;
    if (find_newest(path, &newest)) {
        unlink(segment_path(&arena, path, segment_before(newest)));
        unlink(segment_path(&arena, path, newest));
    }
    unlink(path);
    arena_free(&arena);
}

/* ---- Reading ---- */

static int open_segment(const char *path, struct log_segment segment)
{
    struct arena arena = {0};
    int fd = open(segment_path(&arena, path, segment), READ_FLAGS | O_NOFOLLOW);
    int reason = errno;
    arena_free(&arena);
    errno = reason;
    return fd;
}

/* A log that has not been rotated is one segment without an end. It is opened before the link is
 * read, since it may be rotated between the two. */
static int open_newest(const char *path, struct log_segment *newest)
{
    *newest = (struct log_segment){.to = MAX_OFFSET};
    int fd = open(path, READ_FLAGS | O_NOFOLLOW);
    if (fd >= 0 || errno != ELOOP)
        return fd;
    return find_newest(path, newest) ? open_segment(path, *newest) : open(path, READ_FLAGS);
}

int64_t log_end_offset(const char *path)
{
    struct log_segment newest;
    struct stat status;
    int fd = open_newest(path, &newest);
    if (fd < 0)
        return -1;
    bool is_regular = fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
    close(fd);
    errno = EINVAL;
    return is_regular ? newest.from + status.st_size : -1;
}

/* Its offsets count from the start of the log. */
struct log_cursor {
    int64_t from, to; /* what is wanted; `from` advances past bytes that are gone */
    char *out;
    int64_t length; /* read so far */
};

/* Closes `fd`. Call it for the older segment first. */
static void read_segment(struct log_cursor *cursor, int fd, struct log_segment segment, ino_t inode)
{
    if (fd < 0)
        return;
    if (cursor->length == 0 && cursor->from < cursor->to && cursor->from < segment.from)
        cursor->from = segment.from;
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
    struct log_cursor cursor = {.from = from, .to = to < end ? to : end};
    cursor.out = out;
    struct log_segment newest;
    int fd = open_newest(range->path, &newest);
    if (from < newest.from) {
        struct log_segment older = segment_before(newest);
        read_segment(&cursor, open_segment(range->path, older), older, range->inode);
    }
    read_segment(&cursor, fd, newest, range->inode);
    /* A file that is missing or too short has lost the rest as well. */
    bool is_rest_gone = cursor.from > end || (cursor.length == 0 && cursor.from < cursor.to);
    *offset = is_rest_gone ? range->size : cursor.from - range->start;
    return (size_t)cursor.length;
}
