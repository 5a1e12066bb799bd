/* One pod's log, from `kubectl logs --timestamps`, which may break off and be asked for again. That
 * starts at a whole second, so the lines of the latest second are counted. */
#pragma once

#include "base/buffer.h"

#include <stdbool.h>

enum {
    MAX_STAMP = 40
};

/* Start it zeroed. */
struct transcript {
    char second[MAX_STAMP]; /* for --since-time; empty before the first line */
    long seen;              /* lines of that second */
    long repeats;           /* of those, that are yet to come again */
    struct buffer unfinished;
    bool is_in_long_line, shows_long_line;
    bool is_in_message;
};

/* A pod has one log for both its streams, so Longboat's own messages are told by their look. */
typedef void transcript_taker(void *context, bool is_message, const char *bytes, size_t length);

void transcript_feed(struct transcript *transcript, const char *bytes, size_t length,
                     transcript_taker *take, void *context);
/* The log starts again, at `second`. */
void transcript_resume(struct transcript *transcript);
/* Hands over a last line that has no end, and frees the rest. */
void transcript_end(struct transcript *transcript, transcript_taker *take, void *context);
