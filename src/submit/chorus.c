#include "submit/chorus.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define OWN_MESSAGE "longboat: "
#define REPORT OWN_MESSAGE "job failed"

enum {
    /* Of an unfinished line. Past this, it is shown as it comes. */
    MAX_HELD = 64 * 1024,
    REMEMBERED = 256,
    /* The same words after this long tell of something new. */
    ECHO_TIME = 30000,
};

struct stream {
    struct buffer unfinished;
    char *message; /* the first line of the message that it is in, or NULL */
};

struct voice {
    const char *name;
    struct stream streams[2]; /* its output, and its errors */
};

/* A line of a message, and who has said it. */
struct saying {
    char *text;
    millis at;
    bool *said_by;
};

struct chorus {
    struct arena arena;
    struct voice *voices;
    int nodes;
    struct saying sayings[REMEMBERED];
    int next_saying;

    const struct stream *open; /* whose line has been shown in part, or NULL */
    int open_fd;

    struct buffer report;
    int report_fd;
    millis reported_at;
};

struct chorus *chorus_new(int nodes)
{
    struct chorus *chorus = xcalloc(1, sizeof *chorus);
    chorus->nodes = nodes;
    chorus->voices = arena_alloc(&chorus->arena, (size_t)nodes, sizeof *chorus->voices);
    for (int node = 0; node < nodes; node++)
        chorus->voices[node].name = arena_printf(&chorus->arena, "node %d", node);
    return chorus;
}

void chorus_name(struct chorus *chorus, int node, const char *name)
{
    chorus->voices[node].name = arena_strdup(&chorus->arena, name);
}

static void remember(struct chorus *chorus, int node, const char *text)
{
    struct saying *saying = &chorus->sayings[chorus->next_saying];
    chorus->next_saying = (chorus->next_saying + 1) % REMEMBERED;
    free(saying->text);
    free(saying->said_by);
    *saying = (struct saying){xstrdup(text), clock_now(), xcalloc((size_t)chorus->nodes, 1)};
    saying->said_by[node] = true;
}

/* A node that says something twice has two things to tell, so each saying answers for it once. */
static bool is_echo(struct chorus *chorus, int node, const char *text)
{
    for (int i = 0; i < REMEMBERED; i++) {
        struct saying *saying = &chorus->sayings[(chorus->next_saying + i) % REMEMBERED];
        if (saying->text && !saying->said_by[node] && clock_now() - saying->at < ECHO_TIME &&
            text_equal(saying->text, text))
            return saying->said_by[node] = true;
    }
    remember(chorus, node, text);
    return false;
}

/* A message goes on in indented lines, which count as the same only under the same first line. */
static bool repeats_a_message(struct chorus *chorus, int node, struct stream *stream)
{
    const char *line = buffer_text(&stream->unfinished);
    if (!stream->message || !text_starts(line, "  ")) {
        free(stream->message);
        stream->message = text_starts(line, OWN_MESSAGE) ? xstrdup(line) : NULL;
    }
    if (!stream->message)
        return false;
    struct buffer both = {0};
    buffer_printf(&both, "%s%s", stream->message, line);
    bool repeats = is_echo(chorus, node, buffer_text(&both));
    buffer_free(&both);
    return repeats;
}

static void end_open_line(struct chorus *chorus)
{
    if (chorus->open)
        write_all(chorus->open_fd, "\n", 1);
    chorus->open = NULL;
}

void chorus_show_report(struct chorus *chorus)
{
    if (chorus->report.length > 0)
        end_open_line(chorus);
    write_all(chorus->report_fd, chorus->report.data, chorus->report.length);
    buffer_free(&chorus->report);
}

/* A report names its own ranks and hosts, which need not be those of the node that was first. */
static struct buffer *begin_line(struct chorus *chorus, int node, int fd, struct buffer *out)
{
    const struct voice *voice = &chorus->voices[node];
    const char *message = voice->streams[fd == STDERR_FILENO].message;
    if (!message || !text_starts(message, REPORT)) {
        end_open_line(chorus);
        buffer_printf(out, "[%s] ", voice->name);
        return out;
    }
    chorus->report_fd = fd;
    chorus->reported_at = clock_now();
    return &chorus->report;
}

static void finish_line(struct chorus *chorus, int node, int fd, struct buffer *out)
{
    struct stream *stream = &chorus->voices[node].streams[fd == STDERR_FILENO];
    struct buffer *line = &stream->unfinished;
    if (!repeats_a_message(chorus, node, stream)) {
        struct buffer *to = begin_line(chorus, node, fd, out);
        buffer_append(to, line->data, line->length);
    }
    buffer_consume(line, line->length);
}

/* It stays one line, unless another node has something to show before its end. */
static void open_line(struct chorus *chorus, int node, int fd, struct buffer *out)
{
    struct stream *stream = &chorus->voices[node].streams[fd == STDERR_FILENO];
    free(stream->message);
    stream->message = NULL;
    buffer_append(begin_line(chorus, node, fd, out), stream->unfinished.data,
                  stream->unfinished.length);
    buffer_free(&stream->unfinished);
    chorus->open = stream;
    chorus->open_fd = fd;
}

void chorus_feed(struct chorus *chorus, int node, int fd, const char *bytes, size_t length)
{
    if (chorus->nodes == 1) {
        write_all(fd, bytes, length);
        return;
    }
    /* Others that go on for so long have done without the node that reported. */
    if (clock_now() - chorus->reported_at >= ECHO_TIME)
        chorus_show_report(chorus);
    struct stream *stream = &chorus->voices[node].streams[fd == STDERR_FILENO];
    struct buffer out = {0};
    for (const char *end = bytes + length; bytes < end;) {
        const char *line_end = memchr(bytes, '\n', (size_t)(end - bytes));
        const char *next = line_end ? line_end + 1 : end;
        bool is_open = chorus->open == stream;
        buffer_append(is_open ? &out : &stream->unfinished, bytes, (size_t)(next - bytes));
        bytes = next;
        if (is_open && line_end)
            chorus->open = NULL;
        else if (line_end)
            finish_line(chorus, node, fd, &out);
        else if (stream->unfinished.length >= MAX_HELD)
            open_line(chorus, node, fd, &out);
    }
    write_all(fd, out.data, out.length);
    buffer_free(&out);
}

void chorus_free(struct chorus *chorus)
{
    for (int node = 0; chorus && node < chorus->nodes; node++) {
        struct voice *voice = &chorus->voices[node];
        for (int i = 0; i < 2; i++) {
            if (voice->streams[i].unfinished.length > 0)
                chorus_feed(chorus, node, i ? STDERR_FILENO : STDOUT_FILENO, "\n", 1);
            buffer_free(&voice->streams[i].unfinished);
            free(voice->streams[i].message);
        }
    }
    for (int i = 0; chorus && i < REMEMBERED; i++) {
        free(chorus->sayings[i].text);
        free(chorus->sayings[i].said_by);
    }
    if (chorus) {
        end_open_line(chorus);
        chorus_show_report(chorus);
        arena_free(&chorus->arena);
    }
    free(chorus);
}
