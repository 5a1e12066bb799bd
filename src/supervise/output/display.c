#include "supervise/output/display.h"

#include "base/say.h"
#include "supervise/output/sink.h"

#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    WAIT_SLICE = 50,
    EXPLAIN_AFTER = 2000,
};

static const struct sink_limits limits = {
    .memory = (size_t)512 << 10,
    .disk = (size_t)256 << 20,
    .patience = 250,
};

static bool same_file(int a, int b)
{
    struct stat first;
    struct stat second;
    return fstat(a, &first) == 0 && fstat(b, &second) == 0 && first.st_dev == second.st_dev &&
           first.st_ino == second.st_ino;
}

static void write_to_sink(void *sink, const char *data, size_t length)
{
    sink_write(sink, data, length);
}

static void write_message(void *display, const char *text, size_t length)
{
    console_announce(display_console(display, CHANNEL_STDERR), text, length);
}

void display_open(struct display *display, uv_loop_t *loop, const char *folder)
{
    *display = (struct display){.folder = folder, .wake_at = NEVER};
    display->count = same_file(STDOUT_FILENO, STDERR_FILENO) ? 1 : CHANNEL_COUNT;
    for (int channel = 0; channel < display->count; channel++) {
        int fd = STDOUT_FILENO + channel;
        display->sinks[channel] = sink_open(fd, folder, limits);
        display->consoles[channel] = (struct console){
            .write = write_to_sink, .context = display->sinks[channel], .terminal = isatty(fd)};
    }
    uv_timer_init(loop, &display->timer);
    display->timer.data = display;
    say_through(write_message, display);
}

struct console *display_console(struct display *display, enum channel channel)
{
    return &display->consoles[display->count == 1 ? 0 : channel];
}

static void on_timer(uv_timer_t *timer)
{
    struct display *display = timer->data;
    display->wake_at = NEVER;
    display_pump(display);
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
    uv_update_time(display->timer.loop);
    uv_timer_start(&display->timer, on_timer, wake_at > now ? (uint64_t)(wake_at - now) : 1, 0);
}

void display_announce(struct display *display, const char *lines)
{
    write_message(display, lines, strlen(lines));
}

/* Standard error is closed last, and can still tell of trouble with standard output. */
static bool can_speak_of(const struct display *display, int channel)
{
    return channel + 1 < display->count;
}

static void await_sink(struct display *display, int channel, millis timeout,
                       bool (*interrupted)(void *context), void *context)
{
    millis began = clock_now();
    millis moved_at = began;
    bool explained = !can_speak_of(display, channel);
    for (;;) {
        enum sink_state state = sink_wait(display->sinks[channel], WAIT_SLICE);
        millis now = clock_now();
        if (state == SINK_MOVING)
            moved_at = now;
        if (state == SINK_DRAINED || now - moved_at > timeout || interrupted(context))
            return;
        if (!explained && now - began >= EXPLAIN_AFTER) {
            say(SAY_INFO, "waiting for whatever reads standard output to take the rest (Ctrl-C "
                          "saves it to a file)");
            explained = true;
        }
    }
}

void display_close(struct display *display, const struct console_rules *rules,
                   bool (*interrupted)(void *context), void *context)
{
    struct arena arena = {0};
    for (int channel = 0; channel < display->count; channel++) {
        console_finish(&display->consoles[channel]);
        bool paged = isatty(STDIN_FILENO) && !display->consoles[channel].terminal;
        await_sink(display, channel, paged ? rules->pager_timeout : rules->timeout, interrupted,
                   context);
        const char *path =
            arena_printf(&arena, "%s/unshown-%s.log", display->folder, channel_name(channel));
        size_t saved = sink_close(display->sinks[channel], path);
        if (saved > 0 && can_speak_of(display, channel))
            say(SAY_WARNING, "standard output did not take the last %zu bytes; they are in %s",
                saved, path);
    }
    say_through(NULL, NULL);
    uv_close((uv_handle_t *)&display->timer, NULL);
    arena_free(&arena);
}
