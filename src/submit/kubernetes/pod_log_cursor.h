/* A position in one pod's log, so that `kubectl logs --timestamps` can be resumed after it has
 * broken off, and each line is shown once. --since-time starts at a whole second, so the lines of
 * the latest second are counted. */
#pragma once

#include "base/line_splitter.h"

enum {
    MAX_TIMESTAMP_BYTES = 40
};

/* Set the first two, and zero the rest. */
struct pod_log_cursor {
    /* A pod has one log for both its streams, so Longboat's own messages are recognised by their
     * prefix. */
    void (*on_line)(void *context, bool is_message, const char *bytes, size_t length);
    void *context;

    char second[MAX_TIMESTAMP_BYTES]; /* for --since-time; empty before the first line */
    long seen;                        /* lines of that second */
    long repeats;                     /* of those, that are yet to come again */
    struct line_splitter lines;
    bool is_in_long_line, shows_line, is_in_message;
};

void pod_log_cursor_feed(struct pod_log_cursor *cursor, const char *bytes, size_t length);
/* The log starts again, at `second`. */
void pod_log_cursor_resume(struct pod_log_cursor *cursor);
/* Passes on a last line that has no end, and frees the rest. */
void pod_log_cursor_finish(struct pod_log_cursor *cursor);
