#include "supervise/output/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

enum {
    DEFAULT_PIPE_SIZE = 64 * 1024,
    LARGE_PIPE_SIZE = 256 * 1024,
    /* More than any pipe holds, so that a drain ends even while a leftover child keeps writing. */
    MAX_DRAIN_BYTES = 2 * 1024 * 1024,
    /* Shorter throttles are common with a chatty worker, and must not hide that it is hung. */
    LONG_THROTTLE = 400,
    /* A longer line is filtered in parts. */
    MAX_FILTERED_LINE_BYTES = 256 * 1024,
};

static void filter_line(const struct stream *stream, struct text_line line)
{
    const struct strlist *needles = &stream->filter->needles;
    bool matches = false;
    for (int i = 0; !matches && i < needles->count; i++)
        matches = memmem(line.text, line.length, needles->items[i], strlen(needles->items[i]));
    if (!matches)
        return;
    struct buffer copy = {0};
    buffer_add(&copy, stream->shown.prefix ? stream->shown.prefix : "");
    buffer_append(&copy, line.text, line.length);
    buffer_add(&copy, "\n");
    logfile_write(stream->filter->log, copy.data, copy.length);
    buffer_free(&copy);
}

/* Returns how much of `data` is for the console. Paddle writes its report in one piece, with blank
 * lines and a rule above it. */
static size_t cut_at_termination(struct stream *stream, const char *data, size_t length)
{
    if (stream->termination != TERMINATION_AWAITED)
        return stream->termination == TERMINATION_SHOWN ? length : 0;
    const char *end = memmem(data, length, "C++ Traceback", strlen("C++ Traceback"));
    end = end ? end : memmem(data, length, "FatalError", strlen("FatalError"));
    if (!end)
        return length;
    stream->termination = TERMINATION_HIDDEN;
    while (end > data && end[-1] != '\n')
        end--;
    const char *blank = end;
    while (blank > data && (blank[-1] == '\n' || blank[-1] == '-'))
        blank--;
    return blank == data
               ? 0
               : (size_t)((const char *)memchr(blank, '\n', (size_t)(end - blank)) + 1 - data);
}

void stream_hide_termination(struct stream *stream)
{
    stream_drain(stream);
    if (stream->termination == TERMINATION_SHOWN)
        stream->termination = TERMINATION_AWAITED;
}

static void deliver(struct stream *stream, const char *data, size_t length)
{
    stream->active_at = clock_now();
    if (!stream->began_at)
        stream->began_at = stream->active_at;
    logfile_write(stream->log, data, length);
    tail_add(&stream->tail, data, length);
    progress_filter_feed(&stream->progress, data, length, stream->active_at);
    if (stream->on_data)
        stream->on_data(stream->data_context, data, length);
    if (stream->filter) {
        line_splitter_feed(&stream->lines, data, length);
        for (struct text_line line; line_splitter_next(&stream->lines, &line);)
            filter_line(stream, line);
    }
    size_t shown = cut_at_termination(stream, data, length);
    if (stream->shown.console && shown > 0) {
        console_feed(&stream->shown, data, shown, stream->active_at);
        display_pump(stream->display);
    }
}

/* Returns how much was relayed. */
static size_t relay_once(struct stream *stream)
{
    static char data[LARGE_PIPE_SIZE];
    ssize_t length = read(stream->fd, data, sizeof data);
    if (length <= 0) {
        /* A terminal ends with EIO. */
        stream->ended = length == 0 || (errno != EAGAIN && errno != EINTR);
        if (stream->ended)
            uv_poll_stop(&stream->poll);
        return 0;
    }
    /* Only pipes that fill up grow, since the kernel limits each user's total. */
    if (length >= DEFAULT_PIPE_SIZE && !stream->enlarged) {
        fcntl(stream->fd, F_SETPIPE_SZ, LARGE_PIPE_SIZE);
        stream->enlarged = true;
    }
    deliver(stream, data, (size_t)length);
    return (size_t)length;
}

static bool is_throttled(struct stream *stream)
{
    struct filter *filter = stream->filter;
    struct console *console = stream->shown.console;
    struct logfile *files[] = {stream->log, filter ? filter->log : NULL,
                               console ? display_file(stream->display, console) : NULL};
    for (size_t i = 0; i < COUNT_OF(files); i++)
        if (logfile_throttle(files[stream->next_throttle++ % COUNT_OF(files)], &stream->throttle))
            return true;
    return false;
}

static void on_readable(uv_poll_t *poll, int status, int events)
{
    (void)events;
    struct stream *stream = poll->data;
    if (status < 0) {
        stream_drain(stream);
    } else if (is_throttled(stream)) {
        uv_poll_stop(&stream->poll);
        stream->throttled_at = clock_now();
    } else {
        relay_once(stream);
    }
}

millis stream_held_at(const struct stream *stream)
{
    millis now = clock_now();
    bool is_held = stream->throttled_at && now - stream->throttled_at >= LONG_THROTTLE;
    return is_held ? now : stream->held_until;
}

static void on_unthrottled(void *context, bool has_moved)
{
    struct stream *stream = context;
    stream->held_until = stream_held_at(stream);
    stream->throttled_at = 0;
    if (stream->ended)
        return;
    uv_poll_start(&stream->poll, UV_READABLE, on_readable);
    /* Each stream reads once now, or a chatty worker could take all the room. */
    if (has_moved)
        relay_once(stream);
}

void stream_drain(struct stream *stream)
{
    size_t step = 1;
    for (size_t total = 0; !stream->ended && step > 0 && total < MAX_DRAIN_BYTES; total += step)
        step = relay_once(stream);
}

void stream_resize(struct stream *stream)
{
    struct winsize size;
    if (stream->terminal >= 0 && ioctl(stream->terminal, TIOCGWINSZ, &size) == 0)
        ioctl(stream->fd, TIOCSWINSZ, &size);
}

struct stream *stream_open(uv_loop_t *loop, struct stream_request request)
{
    const struct stream_plan *plan = request.plan;
    struct console *console =
        plan->shown ? display_console(request.display, request.channel) : NULL;
    struct stream *stream = xcalloc(1, sizeof *stream);
    stream->fd = request.fd;
    stream->terminal = isatty(request.fd) ? STDOUT_FILENO + (int)request.channel : -1;
    stream->display = request.display;
    stream->shown = (struct console_source){.console = console, .prefix = plan->prefix};
    stream->filter = plan->filtered ? request.filter : NULL;
    stream->lines.max_length = MAX_FILTERED_LINE_BYTES;
    stream->throttle = (struct file_waiter){.callback = on_unthrottled, .context = stream};

    stream_resize(stream);
    uv_poll_init(loop, &stream->poll, stream->fd);
    stream->poll.data = stream;
    uv_poll_start(&stream->poll, UV_READABLE, on_readable);
    return stream;
}

static void on_closed(uv_handle_t *handle)
{
    free(handle->data);
}

void stream_close(struct stream *stream)
{
    stream_drain(stream);
    file_waiter_cancel(&stream->throttle);
    uv_close((uv_handle_t *)&stream->poll, on_closed);
    close(stream->fd);
    if (stream->shown.console)
        console_source_close(&stream->shown);
    struct text_line line;
    if (line_splitter_flush(&stream->lines, &line))
        filter_line(stream, line);
    line_splitter_free(&stream->lines);
    logfile_close(stream->log);
    tail_free(&stream->tail);
}
