/* Decides which of a worker's output counts as progress: all but a library's repeated warnings,
 * which a hung job goes on printing. A warning is known by a hash of its words, so times, counters
 * and ids do not make it new. No I/O. */
#pragma once

#include "base/clock.h"

#include <stdbool.h>
#include <stddef.h>

enum {
    PROGRESS_LINE_SIZE = 384, /* a longer line is known by its start */
    PROGRESS_WARNINGS_KEPT = 64,
};

/* Start it zeroed. */
struct progress_filter {
    millis progress_at; /* of whole lines */
    millis line_at;     /* when the unfinished line last grew */
    char line[PROGRESS_LINE_SIZE];
    size_t length;
    bool in_warning; /* the last line was one, or was part of one */
    uint32_t seen[PROGRESS_WARNINGS_KEPT];
    unsigned seen_count;
};

void progress_filter_feed(struct progress_filter *filter, const char *data, size_t length,
                          millis now);

/* When the last output that counts came, or 0. */
millis progress_filter_last(const struct progress_filter *filter);
