/* The launcher's standard output and standard error, which workers and Longboat's own messages
 * share. Each has a console that merges lines, and a writer that cannot block the loop. */
#pragma once

#include "job/plan.h"
#include "observe/logfile.h"
#include "supervise/output/console.h"

struct display {
    const char *dir;              /* for what the console does not take in time */
    struct file_queue *dir_queue; /* which writes there */
    /* One when both outputs are the same terminal, pipe or file, so that order holds there. */
    int count;
    /* A regular file is written as a log is, and anything else through a sink. */
    struct logfile *files[CHANNEL_COUNT];
    struct sink *sinks[CHANNEL_COUNT];
    struct file_queue *queues[CHANNEL_COUNT]; /* for `files`; one for both on the same disk */
    struct console consoles[CHANNEL_COUNT];
    struct timer *timer;
    millis wake_at;
};

/* Longboat's own messages go through the display while it is open. A file gets nothing before
 * `dir_queue` has written what came earlier. With no `spool_dir`, only memory is used. */
void display_open(struct display *display, uv_loop_t *loop, const char *dir,
                  struct file_queue *dir_queue, const char *spool_dir);

struct console *display_console(struct display *display, enum channel channel);
/* NULL if that console is no regular file. */
struct logfile *display_file(const struct display *display, const struct console *console);

/* Shows what is due after a console was fed, and wakes up by itself for the rest. */
void display_pump(struct display *display);

void display_announce(struct display *display, const char *lines);

/* Waits until all is shown, the console has taken nothing for too long, or `interrupted` is true.
 * What is left then goes to a file. Returns what file_queue_close() does. */
bool display_close(struct display *display, const struct console_config *config,
                   bool (*interrupted)(void *context), void *context);
