/* The launcher's standard output and standard error, as workers and Longboat share them. */
#pragma once

#include "job/plan.h"
#include "supervise/output/console.h"

#include <uv.h>

struct display {
    const char *folder; /* for what the console does not take in time */
    /* One when both outputs are the same terminal, pipe or file, so that order holds there. */
    int count;
    struct sink *sinks[CHANNEL_COUNT];
    struct console consoles[CHANNEL_COUNT];
    uv_timer_t timer;
    millis wake_at;
};

/* Longboat's own messages go through the display while it is open. */
void display_open(struct display *display, uv_loop_t *loop, const char *folder);

struct console *display_console(struct display *display, enum channel channel);

/* Shows what is due after a console was fed, and wakes up by itself for the rest. */
void display_pump(struct display *display);

void display_announce(struct display *display, const char *lines);

/* Waits until all is shown, the console has taken nothing for too long, or `interrupted` says so.
 * What is left then goes to a file. */
void display_close(struct display *display, const struct console_rules *rules,
                   bool (*interrupted)(void *context), void *context);
