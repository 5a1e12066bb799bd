/* A work queue for file operations, so that a hung file system cannot block the event loop. To
 * base/work_queue.h it adds memory limits, backpressure, deadlines and callbacks on the loop.
 *
 * While the disk is merely slow, callers throttle their input and nothing is lost. Once a single
 * operation has taken too long the disk counts as hung: input flows again, and what does not fit
 * in memory is dropped.
 *
 * The thread has a descriptor table of its own where the kernel allows it. NFS and FUSE flush a
 * file on every close, so a worker that inherited a log's descriptor would block in its exec.
 *
 * Only the loop's thread may call these functions, except where noted. */
#pragma once

#include "base/loop.h"

#include <stdbool.h>
#include <sys/queue.h>

struct file_queue;

#define FILE_QUEUE_MAX_FDS 2

struct file_queue_limits {
    size_t throttle_bytes; /* of queued output, above which input is throttled */
    size_t max_bytes;      /* of each load, while the disk is hung */
    millis throttle_time;  /* the longest that one operation throttles input, below `max_bytes` */
    millis late_after;     /* the queue is late if its current operation was added this long ago */
    millis hung_after;     /* the disk is hung if one operation has run for this long */
};

extern const struct file_queue_limits file_queue_defaults;

struct file_queue_options {
    const char *name; /* of what it writes to, for warnings; NULL for none */
    struct file_queue_limits limits;
    /* The queue takes these over, and closes them last. Only its tasks may use them. -1 is none. */
    int fds[FILE_QUEUE_MAX_FDS];
    int fd_count;
    /* Optional. Each operation waits for those added there before it, unless that queue is late. */
    struct file_queue *leader;
    /* Optional. A queue for the same disk, which warns of failures so that none is logged twice. */
    struct file_queue *reports_to;
    /* Optional. Polled by file_queue_drain(), with the current operation's time so far. */
    bool (*should_give_up)(void *context, millis stalled);
    void *context;
};

/* With no `fds`, its thread starts only for the first operation. */
struct file_queue *file_queue_open(uv_loop_t *loop, struct file_queue_options options);
struct file_queue_options file_queue_options_of(const struct file_queue *queue);
/* Waits until all is done or the queue is late. False if its thread is left blocked, which may
 * keep the process from being reaped. Close a follower before its leader. Takes NULL too. */
bool file_queue_close(struct file_queue *queue);

/* Counted apart, so that a flood of output leaves room for events. */
enum file_load {
    LOAD_OUTPUT,
    LOAD_RECORDS,
    LOAD_COUNT,
};

/* Runs on the queue's thread. `data` is aligned for any type, and a zero byte follows it. */
typedef void file_task(void *context, const void *data, size_t length);

/* Check it before adding anything but the clean-up of what was added earlier. */
bool file_queue_has_room(struct file_queue *queue, enum file_load load);
/* Copies `data`, and counts it as LOAD_RECORDS. */
void file_queue_add(struct file_queue *queue, file_task *task, void *context, const void *data,
                    size_t length);

struct file_operation;
/* The same for LOAD_OUTPUT. When the queue is behind, `data` joins the operation `*last`, if that
 * has not begun. Set `*last` to NULL at first, and then leave it to the queue. */
void file_queue_append(struct file_queue *queue, struct file_operation **last, file_task *task,
                       void *context, const void *data, size_t length);
/* The next append begins a new operation. */
void file_queue_split(struct file_queue *queue, struct file_operation **last);

/* As file_write() and dir_make(), if there is room. */
void file_queue_write_file(struct file_queue *queue, const char *path, const char *text,
                           bool truncate, mode_t mode);
void file_queue_make_dir(struct file_queue *queue, const char *path);
/* How many calls of those two have failed, or found no room. */
int file_queue_failures(struct file_queue *queue);

/* For tasks: has the loop warn that `path` cannot be written, if `reason` is a new one. */
void file_queue_report(struct file_queue *queue, const char *path, int reason);

bool file_queue_is_late(struct file_queue *queue);

typedef void file_callback(void *context, bool is_done);

/* A zeroed waiter is not waiting. One that is must not move. */
struct file_waiter {
    file_callback *callback;
    void *context;

    struct file_queue *queue;
    TAILQ_ENTRY(file_waiter) link;
    uint64_t number; /* of the operation that it waits for */
    millis deadline;
    bool awaits_follower;
    bool ignores_result; /* the leader was done, and it now waits for the follower */
};

/* Calls back, perhaps at once, when all that has been added is done or the queue is late. It waits
 * for its latest follower too, which does not change the result. */
void file_queue_flush(struct file_queue *queue, struct file_waiter *waiter);
/* Whether no more output should be read for now. If so, it calls back when to try again. */
bool file_queue_throttle(struct file_queue *queue, struct file_waiter *waiter);
void file_waiter_cancel(struct file_waiter *waiter);

/* Blocks until all is done, the queue is late, or `timeout` has passed. True if all is done. */
bool file_queue_wait(struct file_queue *queue, millis timeout);
/* For the exit. Blocks until all is done or, after `late_after`, `should_give_up` is true or
 * there is none. */
bool file_queue_drain(struct file_queue *queue);

bool file_is_regular(int fd);
/* Whether `fd` is a regular file that may block when it is closed, as on NFS. */
bool file_is_remote(int fd);
