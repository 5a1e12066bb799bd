/* Scans one output stream of a worker as it arrives, in bounded memory, for tracebacks, crashes and
 * the numbers of collectives. A zeroed scanner is ready for use. */
#pragma once

#include "supervise/failure/crash.h"
#include "supervise/failure/sequence.h"
#include "supervise/failure/traceback.h"

struct scanner {
    struct buffer line; /* whose end has yet to come */
    int plain_lines;    /* since the last that was part of an error */
    struct traceback_reader tracebacks;
    struct crash crash;
    struct collective_sequence sequence;
};

/* Returns whether the data held an error. */
bool scanner_feed(struct scanner *scanner, const char *data, size_t length, millis now);
/* The output is over. */
void scanner_finish(struct scanner *scanner, millis now);
void scanner_free(struct scanner *scanner);
