/* Merges the output of many workers into whole lines. It does no I/O of its own.
 *
 * Complete lines pass straight through. An unfinished one, such as a prompt, is shown after a
 * moment, and its source then owns the console: other lines are held back until it is finished.
 * If that takes too long, or it is a progress bar, the line is broken off, and shown again whole
 * when it continues. */
#pragma once

#include "base/buffer.h"
#include "base/clock.h"

#include <stdbool.h>

enum {
    CONSOLE_PARTIAL_DELAY = 20, /* before an unfinished line is shown */
    /* Other sources wait for it to end, for this long and up to this much in all. */
    CONSOLE_HOLD_TIME = 500,
    CONSOLE_HOLD_BYTES = 8 * 1024 * 1024,
};

typedef void console_writer(void *context, const char *data, size_t length);

struct console {
    console_writer *write;
    void *context;
    bool terminal;

    bool line_open;               /* the last byte written was no newline */
    struct console_source *owner; /* of that line, unless it has ended */
    millis hold_until;            /* 0 while nobody waits for the owner */
    struct console_source *waiting;
    size_t held; /* bytes that are pending, over all sources */
};

/* One stream's input to a console. */
struct console_source {
    struct console *console;
    const char *prefix; /* or NULL */

    struct buffer pending; /* not yet shown */
    size_t complete;       /* how much of that is whole lines */
    millis partial_due;    /* when to show the rest of it */
    struct console_source *next_waiting;

    struct buffer fragment; /* what was shown of the current line */
    bool redraws;           /* that line has a carriage return */
    bool erased;            /* it was wiped off a terminal to make way */
    bool mid_line;          /* it has had its prefix */
};

/* Call console_pump() after this. */
void console_feed(struct console_source *source, const char *data, size_t length, millis now);

/* Shows what is due, and returns when to call again, or NEVER. */
millis console_pump(struct console *console, millis now);

/* Shows all that the source has left, and frees it. */
void console_source_close(struct console_source *source);

/* Shows whole lines at once, ahead of any that are held back. */
void console_announce(struct console *console, const char *lines, size_t length);

/* Ends an unfinished line on a terminal, so that the shell's prompt starts a new one. */
void console_finish(struct console *console);
