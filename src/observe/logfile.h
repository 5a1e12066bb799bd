/* A log file that training does not depend on. A file queue writes it, so no call here blocks.
 *
 * A plain log grows without limit. While its disk is slow its writer is throttled, and what cannot
 * be written is replaced by a note of its size.
 *
 * A rotating log keeps its newest two segments (see log_segments.h), and never throttles its
 * writer. Output that the disk has not taken waits in memory, and is dropped once it is older than
 * those two segments. Its offsets count dropped output too.
 *
 * Every function takes NULL for no log. */
#pragma once

#include "observe/file_queue.h"

struct logfile;

/* NULL if `path` is. */
struct logfile *logfile_open(struct file_queue *queue, const char *path, bool truncate,
                             mode_t mode);
/* For one of the queue's own descriptors. */
struct logfile *logfile_adopt(struct file_queue *queue, const char *name, int fd);
/* Only the owner can read its files. It continues `previous`, a closed log at the same path, if
 * that is not NULL. */
struct logfile *logfile_open_rotating(struct file_queue *queue, const char *path,
                                      int64_t segment_size, const struct logfile *previous);

void logfile_write(struct logfile *log, const char *data, size_t length);
/* As file_queue_throttle(). */
bool logfile_throttle(struct logfile *log, struct file_waiter *waiter);
/* Also releases it. */
void logfile_close(struct logfile *log);

/* A reference keeps its path and state readable after it is closed. */
struct logfile *logfile_retain(struct logfile *log);
void logfile_release(struct logfile *log);

const char *logfile_path(const struct logfile *log);

/* As far as the queue has come. */
struct log_state {
    bool is_regular; /* false until it is open */
    bool has_gaps;   /* a write has failed, and has not been made up for */
    bool is_closed;
    ino_t inode;        /* 0 for a rotating log */
    int64_t start, end; /* the log's size when it was opened, and after the last write */
    int64_t truncated;  /* bytes that something else has cut from a plain log since then */
};

/* Any thread may call it. */
struct log_state logfile_state(struct logfile *log);

/* For a rotating log, which otherwise has no file before its first output. */
void logfile_create(struct logfile *log);
/* For a rotating log: the most that it now takes on disk, or in memory. */
int64_t logfile_kept_bytes(const struct logfile *log);
/* For a closed rotating log: drops what waits in memory, and removes its files. */
void logfile_remove(struct logfile *log);
