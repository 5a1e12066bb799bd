/* Scans one output stream of a worker as it arrives, in bounded memory, for tracebacks, crashes and
 * the numbers of collectives. A zeroed scanner is ready for use. */
#pragma once

#include "supervise/failure/traceback.h"

/* What a process prints as it crashes: an uncaught C++ exception, the dump of Python's fault
 * handler, or the message of Paddle's. */
struct crash {
    millis began_at;       /* 0 if there has been none */
    long lines_after;      /* that are no part of it */
    struct buffer message; /* the first lines of the C++ exception, if there was one */
    int message_lines;
    struct buffer fault;       /* such as "Fatal Python error: Aborted" */
    struct frame_quote frames; /* of the thread that crashed, or else of the main one */
    bool knows_thread;
    bool was_in_script; /* the main thread had not left it */
    bool is_in_dump, keeps_frames;
};

/* How far a rank has come in the collectives of a process group, as PyTorch's NCCL watchdog and
 * Paddle's tracer log it after a time-out. */
struct collective_sequence {
    bool is_known;
    char group[48]; /* a name that all of its ranks share */
    long long entered, completed;
};

static inline bool sequence_is_waiting(const struct collective_sequence *sequence)
{
    return sequence->is_known && sequence->entered > sequence->completed;
}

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
