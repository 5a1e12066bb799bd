/* A worker's standard output or standard error: reads its pipe or pseudo-terminal on the loop, and
 * relays it to its log file, the console and a filter. It stops reading while a slow disk is
 * behind, which is backpressure on the worker. */
#pragma once

#include "base/line_splitter.h"
#include "base/loop.h"
#include "job/plan.h"
#include "supervise/output/display.h"
#include "supervise/output/progress_filter.h"
#include "supervise/output/tail.h"

/* torchrun's --duplicate-stdout-filters and --duplicate-stderr-filters: the lines that contain one
 * of `needles` are copied to a log that all workers share. */
struct filter {
    struct strlist needles;
    struct logfile *log;
};

struct stream {
    uv_poll_t poll;
    int fd; /* our end */
    bool ended;
    int terminal;  /* the launcher's descriptor that it imitates, or -1 if it is a pipe */
    bool enlarged; /* its pipe has been */
    struct display *display;
    struct logfile *log; /* NULL only if the job has no directory to write to */
    struct file_waiter throttle;
    size_t next_throttle; /* which of its files is checked first, in round robin */
    millis throttled_at;  /* 0 while it is being read */
    millis held_until;    /* when its last long throttle ended, or 0 */
    struct console_source shown;
    enum {
        TERMINATION_SHOWN,
        TERMINATION_AWAITED,
        TERMINATION_HIDDEN,
    } termination;
    struct filter *filter;      /* or NULL */
    struct line_splitter lines; /* for the filter */
    struct tail tail;
    struct progress_filter progress;
    millis began_at, active_at; /* of its first and last output, or 0 */
    void (*on_data)(void *context, const char *data, size_t length); /* optional */
    void *data_context;
};

struct stream_request {
    const struct stream_plan *plan;
    enum channel channel;
    struct display *display;
    struct filter *filter;
    int fd; /* a pipe or a pseudo-terminal, which the stream takes over */
};

/* The caller opens the stream's log. */
struct stream *stream_open(uv_loop_t *loop, struct stream_request request);

/* Relays all that has been written so far, without waiting for more. */
void stream_drain(struct stream *stream);

/* When a stalled disk last held it up, and so perhaps its worker; or 0. */
millis stream_held_at(const struct stream *stream);

/* For a worker that gets SIGTERM because the job has succeeded. Paddle reports that signal as a
 * "FatalError". That report, and what follows it, then go only to the log. */
void stream_hide_termination(struct stream *stream);

/* Passes on the size of the launcher's terminal. */
void stream_resize(struct stream *stream);

/* Drains the stream, and frees it once the loop has run. */
void stream_close(struct stream *stream);
