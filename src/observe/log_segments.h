/* A rotating log on disk, and reading any log by offset. These calls block.
 *
 * A rotating log is cut into segments of equal size, of which the newest two are kept. NAME is the
 * newest. A full one is renamed to NAME.<from>-<to>, after the offsets that it covers. From the
 * first rotation on, NAME.offsets holds the "<from>-<to>" of the newest. A reader checks that file
 * before and after it opens NAME, as with a seqlock, so it needs no lock, and a writer may be
 * killed at any point. No links are used, since network and FUSE file systems often have none. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Opens for writing the segment that starts at `from`. If it is a new one, it becomes the newest,
 * and all but its predecessor are removed. Returns -1, with errno set, on failure. */
int log_segment_open(const char *path, int64_t from, int64_t segment_size);
void log_segments_remove(const char *path);

/* The offset of the end of a log, rotating or plain. -1 if it cannot be read. */
int64_t log_end_offset(const char *path);

/* The part of a log that one stream has written. */
struct log_range {
    const char *path;
    ino_t inode;   /* that the file must have, or 0 for any */
    int64_t start; /* negative if the file has been truncated since */
    int64_t size;
};

/* Reads what is left of the `length` bytes at `*offset`, which counts from the range's start.
 * Advances `*offset` past bytes that are gone, and returns how many were read from there. */
size_t log_range_read(const struct log_range *range, int64_t *offset, char *out, size_t length);
