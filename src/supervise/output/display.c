#include "supervise/output/display.h"

#include "base/files.h"
#include "base/log.h"
#include "supervise/output/sink.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    WAIT_INTERVAL = 50,
    EXPLAIN_AFTER = 2000,
    MAX_UNSAVED_BYTES = 1 << 20,
};

static const struct sink_limits limits = {
    .memory = (size_t)512 << 10,
    .disk = (size_t)256 << 20,
    .write_timeout = 250,
};

enum output_sharing {
    DIFFERENT_DISKS,
    SAME_DISK,
    SAME_FILE,
};

static enum output_sharing compare_outputs(void)
{
    struct stat out;
    struct stat err;
    if (fstat(STDOUT_FILENO, &out) < 0 || fstat(STDERR_FILENO, &err) < 0 ||
        out.st_dev != err.st_dev)
        return DIFFERENT_DISKS;
    return out.st_ino == err.st_ino ? SAME_FILE : SAME_DISK;
}

static void write_to_sink(void *sink, const char *data, size_t length)
{
    sink_write(sink, data, length);
}

static void write_to_file(void *file, const char *data, size_t length)
{
    logfile_write(file, data, length);
}

static void write_message(void *display, const char *text, size_t length)
{
    console_announce(display_console(display, CHANNEL_STDERR), text, length);
}

static void on_timer(void *context)
{
    struct display *display = context;
    display->wake_at = NEVER;
    display_pump(display);
}

/* Gives those of `count` channels from `first` that are regular files one queue, which keeps their
 * order. Workers must not inherit a remote file even for a moment, so only the queue keeps it. */
static void open_files(struct display *display, uv_loop_t *loop, int first, int count)
{
    static const char *const names[] = {"standard output", "standard error"};
    int fds[CHANNEL_COUNT] = {-1, -1};
    for (int channel = first; channel < first + count; channel++) {
        int fd = STDOUT_FILENO + channel;
        if (channel < display->count && file_is_regular(fd))
            fds[channel] = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
        if (fds[display->count == 1 ? 0 : channel] >= 0 && file_is_remote(fd))
            file_replace_with_null(fd);
    }
    if (fds[CHANNEL_STDOUT] < 0 && fds[CHANNEL_STDERR] < 0)
        return;
    struct file_queue_options options = file_queue_options_of(display->dir_queue);
    options.name = "the console's file";
    memcpy(options.fds, fds, sizeof fds);
    options.fd_count = CHANNEL_COUNT;
    options.leader = display->dir_queue;
    struct file_queue *queue = file_queue_open(loop, options);
    for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
        if (fds[channel] < 0)
            continue;
        display->queues[channel] = queue;
        display->files[channel] = logfile_adopt(queue, names[channel], fds[channel]);
    }
}

void display_open(struct display *display, uv_loop_t *loop, const char *dir,
                  struct file_queue *dir_queue, const char *spool_dir)
{
    *display = (struct display){.dir = dir, .dir_queue = dir_queue, .wake_at = NEVER};
    enum output_sharing sharing = compare_outputs();
    display->count = sharing == SAME_FILE ? 1 : CHANNEL_COUNT;
    int together = sharing == DIFFERENT_DISKS ? 1 : CHANNEL_COUNT;
    for (int first = 0; first < CHANNEL_COUNT; first += together)
        open_files(display, loop, first, together);
    for (int channel = 0; channel < display->count; channel++) {
        int fd = STDOUT_FILENO + channel;
        if (display->files[channel]) {
            display->consoles[channel] =
                (struct console){.write = write_to_file, .context = display->files[channel]};
            continue;
        }
        display->sinks[channel] = sink_open(fd, spool_dir, limits);
        display->consoles[channel] = (struct console){
            .write = write_to_sink, .context = display->sinks[channel], .terminal = isatty(fd)};
    }
    display->timer = timer_new(loop, on_timer, display);
    log_set_handler(write_message, display);
}

struct console *display_console(struct display *display, enum channel channel)
{
    return &display->consoles[display->count == 1 ? 0 : channel];
}

struct logfile *display_file(const struct display *display, const struct console *console)
{
    return display->files[console - display->consoles];
}

void display_pump(struct display *display)
{
    millis now = clock_now();
    millis wake_at = NEVER;
    for (int channel = 0; channel < display->count; channel++)
        wake_at = clock_earlier(wake_at, console_pump(&display->consoles[channel], now));
    if (wake_at >= display->wake_at)
        return;
    display->wake_at = wake_at;
    timer_set(display->timer, wake_at);
}

void display_announce(struct display *display, const char *lines)
{
    write_message(display, lines, strlen(lines));
}

/* Standard error is closed last, and can still take messages about standard output. */
static bool can_log_about(const struct display *display, int channel)
{
    return channel + 1 < display->count;
}

static void wait_for_sink(struct display *display, int channel, millis timeout,
                          bool (*interrupted)(void *context), void *context)
{
    millis began = clock_now();
    millis moved_at = began;
    bool explained = !can_log_about(display, channel);
    for (;;) {
        enum sink_state state = sink_wait(display->sinks[channel], WAIT_INTERVAL);
        millis now = clock_now();
        if (state == SINK_MOVING)
            moved_at = now;
        if (state == SINK_DRAINED || now - moved_at > timeout || interrupted(context))
            return;
        if (!explained && now - began >= EXPLAIN_AFTER) {
            log_info("waiting for whatever reads standard output to take the rest (Ctrl-C "
                     "saves it to a file)");
            explained = true;
        }
    }
}

/* Where output goes that a console has not taken by the exit. */
struct unshown_file {
    struct file_queue *queue;
    const char *path;
    struct logfile *log; /* NULL until there is something to save */
    size_t unwritten;
    bool has_failed;
};

static void save_unshown(void *context, const char *data, size_t length)
{
    struct unshown_file *unshown = context;
    if (unshown->has_failed)
        return;
    if (!unshown->log)
        unshown->log = logfile_open(unshown->queue, unshown->path, false, 0666);
    logfile_write(unshown->log, data, length);
    unshown->unwritten += length;
    if (unshown->unwritten < MAX_UNSAVED_BYTES)
        return;
    unshown->unwritten = 0;
    unshown->has_failed = !file_queue_drain(unshown->queue);
}

static void close_sink(struct display *display, int channel)
{
    struct arena arena = {0};
    struct unshown_file unshown = {
        .queue = display->dir_queue,
        .path = arena_printf(&arena, "%s/unshown-%s.log", display->dir, channel_name(channel))};
    size_t saved = sink_close(display->sinks[channel], save_unshown, &unshown);
    bool is_saved = false;
    if (unshown.log && file_queue_drain(unshown.queue))
        is_saved = !logfile_state(unshown.log).has_gaps;
    logfile_close(unshown.log);
    if (saved > 0)
        log_warning("standard output did not take the last %zu bytes; they %s in %s", saved,
                    is_saved ? "are" : "could not all be saved", unshown.path);
    arena_free(&arena);
}

static void discard_message(void *context, const char *text, size_t length)
{
    (void)context, (void)text, (void)length;
}

bool display_close(struct display *display, const struct console_config *config,
                   bool (*interrupted)(void *context), void *context)
{
    for (int channel = 0; channel < display->count; channel++) {
        console_finish(&display->consoles[channel]);
        if (!can_log_about(display, channel))
            log_set_handler(discard_message, NULL);
        if (display->files[channel]) {
            logfile_close(display->files[channel]);
            file_queue_drain(display->queues[channel]);
            continue;
        }
        bool is_paged = isatty(STDIN_FILENO) && !display->consoles[channel].terminal;
        wait_for_sink(display, channel, is_paged ? config->pager_timeout : config->timeout,
                      interrupted, context);
        close_sink(display, channel);
    }
    timer_free(display->timer);
    bool is_closed = true;
    if (display->queues[CHANNEL_STDERR] != display->queues[CHANNEL_STDOUT])
        is_closed = file_queue_close(display->queues[CHANNEL_STDERR]);
    is_closed &= file_queue_close(display->queues[CHANNEL_STDOUT]);
    log_set_handler(NULL, NULL);
    return is_closed;
}
