#include "submit/output_mux.h"

#include "base/files.h"
#include "base/line_splitter.h"
#include "base/text.h"
#include "base/work_queue.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MESSAGE_PREFIX "longboat: "
#define REPORT_PREFIX MESSAGE_PREFIX "job failed"

enum {
    MAX_HELD_BYTES = 64 * 1024, /* of an unfinished line; the rest is shown as it comes */
    RECENT_LINE_COUNT = 256,
    DUPLICATE_WINDOW = 30000, /* after this, the same text is a new message */
    BLOCKED_INTERVAL = 100,
};

/* One node's stdout or stderr. */
struct mux_stream {
    int node, fd;
    struct line_splitter lines;
    char *message; /* the first line of the message that it is in, or NULL */
};

struct mux_recent_line {
    char *text;
    millis at;
    bool *seen_from; /* by node */
};

struct output_mux {
    struct arena arena;
    int nodes;
    const char **names;
    struct mux_stream *streams;    /* two for each node */
    const struct mux_stream *open; /* whose line has been shown in part, or NULL */

    struct mux_recent_line recent[RECENT_LINE_COUNT]; /* a ring */
    int next_recent;

    struct buffer report;
    int report_fd;
    millis reported_at;

    struct work_queue *writer; /* a thread, so that `on_blocked` can run meanwhile; or NULL */
    void (*on_blocked)(void *context);
    void *context;
};

struct output_mux *output_mux_new(int nodes)
{
    struct output_mux *mux = xcalloc(1, sizeof *mux);
    mux->nodes = nodes;
    mux->names = (const char **)arena_alloc(&mux->arena, (size_t)nodes, sizeof *mux->names);
    mux->streams = arena_alloc(&mux->arena, 2 * (size_t)nodes, sizeof *mux->streams);
    for (int node = 0; node < nodes; node++)
        mux->names[node] = arena_printf(&mux->arena, "node %d", node);
    for (int i = 0; i < 2 * nodes; i++)
        mux->streams[i] = (struct mux_stream){
            .node = i / 2, .fd = STDOUT_FILENO + i % 2, .lines.max_length = MAX_HELD_BYTES};
    return mux;
}

void output_mux_set_name(struct output_mux *mux, int node, const char *name)
{
    mux->names[node] = arena_strdup(&mux->arena, name);
}

void output_mux_on_blocked(struct output_mux *mux, void (*on_blocked)(void *context), void *context)
{
    mux->writer = work_queue_start();
    mux->on_blocked = on_blocked;
    mux->context = context;
}

struct mux_write {
    int fd;
    const char *bytes;
    size_t length;
    bool ok;
};

static void perform_write(void *argument)
{
    struct mux_write *task = argument;
    task->ok = write_all(task->fd, task->bytes, task->length) == task->length;
}

static bool write_out(struct output_mux *mux, int fd, const char *bytes, size_t length)
{
    struct mux_write task = {.fd = fd, .bytes = bytes, .length = length};
    if (!mux->writer || length == 0) {
        perform_write(&task);
        return task.ok;
    }
    uint64_t number = work_queue_add(mux->writer, perform_write, &task);
    while (!work_queue_wait(mux->writer, number, BLOCKED_INTERVAL))
        mux->on_blocked(mux->context);
    return task.ok;
}

static void end_open_line(struct output_mux *mux)
{
    if (mux->open)
        write_out(mux, mux->open->fd, "\n", 1);
    mux->open = NULL;
}

void output_mux_flush_report(struct output_mux *mux)
{
    if (mux->report.length == 0)
        return;
    end_open_line(mux);
    write_out(mux, mux->report_fd, mux->report.data, mux->report.length);
    buffer_free(&mux->report);
}

/* Each recent line matches once for each node, since a node that logs a text twice means both. */
static bool was_shown(struct output_mux *mux, int node, const char *text)
{
    for (int i = 0; i < RECENT_LINE_COUNT; i++) {
        struct mux_recent_line *line = &mux->recent[(mux->next_recent + i) % RECENT_LINE_COUNT];
        if (line->text && !line->seen_from[node] && clock_now() - line->at < DUPLICATE_WINDOW &&
            text_equal(line->text, text)) {
            line->seen_from[node] = true;
            return true;
        }
    }
    struct mux_recent_line *line = &mux->recent[mux->next_recent];
    mux->next_recent = (mux->next_recent + 1) % RECENT_LINE_COUNT;
    free(line->text);
    free(line->seen_from);
    *line = (struct mux_recent_line){
        .text = xstrdup(text), .at = clock_now(), .seen_from = xcalloc((size_t)mux->nodes, 1)};
    line->seen_from[node] = true;
    return false;
}

static bool line_starts(struct text_line line, const char *prefix)
{
    return !line.is_partial && line.length >= strlen(prefix) &&
           memcmp(line.text, prefix, strlen(prefix)) == 0;
}

/* A message goes on in indented lines, which count as the same only under the same first line. */
static bool is_duplicate(struct output_mux *mux, struct mux_stream *stream, struct text_line line)
{
    if (!stream->message || !line_starts(line, "  ")) {
        free(stream->message);
        stream->message =
            line_starts(line, MESSAGE_PREFIX) ? strndup(line.text, line.length) : NULL;
    }
    if (!stream->message)
        return false;
    struct buffer key = {0};
    buffer_printf(&key, "%s\n%.*s", stream->message, (int)line.length, line.text);
    bool result = was_shown(mux, stream->node, buffer_text(&key));
    buffer_free(&key);
    return result;
}

/* A long line stays one line, unless another node has something to show before its end. */
static void add_line(struct output_mux *mux, struct mux_stream *stream, struct text_line line,
                     struct buffer *out)
{
    if (mux->open != stream) {
        if (is_duplicate(mux, stream, line))
            return;
        /* A report names its own ranks and hosts, so it gets no prefix. */
        if (stream->message && text_starts(stream->message, REPORT_PREFIX)) {
            buffer_printf(&mux->report, "%.*s\n", (int)line.length, line.text);
            mux->report_fd = stream->fd;
            mux->reported_at = clock_now();
            return;
        }
        end_open_line(mux);
        buffer_printf(out, "[%s] ", mux->names[stream->node]);
    }
    buffer_append(out, line.text, line.length);
    if (!line.is_partial)
        buffer_add(out, "\n");
    mux->open = line.is_partial ? stream : NULL;
}

bool output_mux_write(struct output_mux *mux, int node, int fd, const char *bytes, size_t length)
{
    if (mux->nodes == 1)
        return write_out(mux, fd, bytes, length);
    /* Nodes that go on for so long have done without the one that reported. */
    if (clock_now() - mux->reported_at >= DUPLICATE_WINDOW)
        output_mux_flush_report(mux);
    struct mux_stream *stream = &mux->streams[2 * node + (fd == STDERR_FILENO)];
    struct buffer out = {0};
    struct text_line line;
    line_splitter_feed(&stream->lines, bytes, length);
    while (line_splitter_next(&stream->lines, &line))
        add_line(mux, stream, line, &out);
    if (mux->open == stream && line_splitter_flush(&stream->lines, &line))
        add_line(mux, stream, line, &out);
    bool ok = write_out(mux, fd, out.data, out.length);
    buffer_free(&out);
    return ok;
}

void output_mux_free(struct output_mux *mux)
{
    if (!mux)
        return;
    for (struct mux_stream *stream = mux->streams; stream < mux->streams + 2 * (size_t)mux->nodes;
         stream++) {
        if (stream->lines.pending.length > 0 && !stream->lines.pending_was_returned)
            output_mux_write(mux, stream->node, stream->fd, "\n", 1);
        line_splitter_free(&stream->lines);
        free(stream->message);
    }
    end_open_line(mux);
    output_mux_flush_report(mux);
    for (int i = 0; i < RECENT_LINE_COUNT; i++) {
        free(mux->recent[i].text);
        free(mux->recent[i].seen_from);
    }
    work_queue_stop(mux->writer);
    arena_free(&mux->arena);
    free(mux);
}
