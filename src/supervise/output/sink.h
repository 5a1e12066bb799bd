/* Writes to the launcher's own terminal or pipe without letting it hold up the job.
 *
 * The descriptor is shared with the user's shell, so it cannot be made non-blocking. A thread
 * writes to it instead, from a backlog. Only when that is full is output dropped, with a note. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>
#include <stddef.h>

struct sink_limits {
    size_t memory; /* bytes of the backlog; more than TAIL_SIZE */
    size_t disk;
    millis write_timeout; /* how long a write waits for room before it drops output */
};

struct sink *sink_open(int fd, const char *spool_dir, struct sink_limits limits);
void sink_write(struct sink *sink, const char *data, size_t length);

enum sink_state {
    SINK_DRAINED,
    SINK_MOVING,
    SINK_STALLED,
};

/* Waits up to `timeout` for all to be written. */
enum sink_state sink_wait(struct sink *sink, millis timeout);

typedef void sink_leftover_callback(void *context, const char *data, size_t length);

/* Frees the sink. What was never written goes to `on_leftover`, and its size is returned. */
size_t sink_close(struct sink *sink, sink_leftover_callback *on_leftover, void *context);
