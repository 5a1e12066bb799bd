#include "submit/kubernetes/streams.h"

#include "base/log.h"
#include "base/text.h"
#include "job/rdzv_config.h"
#include "submit/chorus.h"
#include "submit/interrupts.h"
#include "submit/kubernetes/manifests.h"
#include "submit/kubernetes/transcript.h"

#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    /* Each is a kubectl, with tens of megabytes. The others have their turn as these end. */
    MAX_AT_ONCE = 64,
    MAX_FAILURES = 3,
    RESUME_PAUSE = 1000,
    MAX_COMPLAINT = 600,
};

struct stream {
    struct stream *next;
    struct streams *all;
    const char *pod;
    int node;
    struct tool tool; /* with no pid between two calls */
    struct transcript transcript;
    struct buffer complaint;
    int failures; /* in a row */
    millis not_before;
    bool is_last_call; /* begun when the log was whole, so that its end is the log's */
    bool seems_whole;  /* a call has followed it to an end, which may only have been the link's */
    bool had_news;     /* in this call */
    bool is_listed;
    bool is_done;
};

struct streams {
    struct arena arena;
    const struct job_record *job_record;
    struct chorus *chorus;
    struct stream *first;
    int open;
    millis heard_at;
    bool follows;
    bool has_warned, has_told_of_limit;
};

struct streams *streams_new(const struct job_record *job_record, bool follows)
{
    int nodes = json_get_int(job_record->place, "nodes");
    struct streams *streams = xcalloc(1, sizeof *streams);
    streams->job_record = job_record;
    streams->chorus = chorus_new(nodes > 0 && nodes <= MAX_NODES ? nodes : 1);
    streams->follows = follows;
    streams->heard_at = clock_now();
    return streams;
}

static void show(void *context, bool is_message, const char *bytes, size_t length)
{
    struct stream *stream = context;
    stream->had_news = true;
    chorus_feed(stream->all->chorus, stream->node, is_message ? STDERR_FILENO : STDOUT_FILENO,
                bytes, length);
}

static void finish(struct stream *stream)
{
    transcript_end(&stream->transcript, show, stream);
    buffer_free(&stream->complaint);
    stream->is_done = true;
}

static void note_failure(struct stream *stream, const char *why)
{
    struct streams *streams = stream->all;
    if (++stream->failures < MAX_FAILURES)
        return;
    /* The log of a deleted pod goes before the pod does. */
    if (!streams->has_warned && !(stream->is_last_call && stream->seems_whole)) {
        streams->has_warned = true;
        log_warning("cannot read the log of pod %s: %s", stream->pod,
                    text_trim(arena_strdup(&streams->arena, why)));
    }
    if (stream->is_last_call)
        finish(stream);
}

static void call(struct stream *stream, bool is_last)
{
    struct arena arena = {0};
    struct error error;
    struct strlist line =
        kubectl_line(&arena, stream->all->job_record,
                     WORDS("logs", stream->pod, "--container", CONTAINER_NAME, "--timestamps"));
    if (!is_last)
        strlist_add(&arena, &line, "--follow");
    if (*stream->transcript.second)
        strlist_add(&arena, &line,
                    arena_printf(&arena, "--since-time=%s", stream->transcript.second));
    transcript_resume(&stream->transcript);
    buffer_free(&stream->complaint);
    stream->is_last_call = is_last;
    stream->had_news = false;
    if (tool_start(&stream->tool, line.items, TOOL_OUTPUT | TOOL_ERRORS, &error))
        stream->all->open++;
    else
        note_failure(stream, error.message);
    arena_free(&arena);
}

static struct stream *stream_of(struct streams *streams, const struct kube_pod *pod)
{
    struct stream **link = &streams->first;
    while (*link && !text_equal((*link)->pod, pod->name))
        link = &(*link)->next;
    if (!*link) {
        *link = arena_alloc(&streams->arena, 1, sizeof **link);
        **link = (struct stream){
            .all = streams, .pod = arena_strdup(&streams->arena, pod->name), .node = pod->node};
    }
    return *link;
}

static void attend(struct streams *streams, const struct kube_pod *pod)
{
    struct stream *stream = stream_of(streams, pod);
    bool is_last = pod->state == POD_HAS_ENDED || !streams->follows;
    stream->is_listed = true;
    if (stream->is_done || stream->tool.pid || (!is_last && clock_now() < stream->not_before))
        return;
    if (streams->open < (streams->follows ? MAX_AT_ONCE : 1)) {
        call(stream, is_last);
    } else if (!is_last && !streams->has_told_of_limit) {
        streams->has_told_of_limit = true;
        log_info("following %d pods, and the others when they have ended; 'longboat logs -f "
                 "%s' follows every worker",
                 MAX_AT_ONCE, streams->job_record->id);
    }
}

void streams_update(struct streams *streams, const struct survey *survey)
{
    for (struct stream *stream = streams->first; stream; stream = stream->next)
        stream->is_listed = false;
    for (int i = 0; i < survey->pod_count; i++)
        if (survey->pods[i].has_log)
            attend(streams, &survey->pods[i]);
    for (struct stream *stream = streams->first; stream; stream = stream->next)
        if (!stream->is_listed && !stream->tool.pid)
            finish(stream);
}

static void read_complaint(struct stream *stream)
{
    char bytes[MAX_COMPLAINT];
    ssize_t length;
    while ((length = read(stream->tool.errors, bytes, sizeof bytes)) > 0)
        if (stream->complaint.length < MAX_COMPLAINT)
            buffer_append(&stream->complaint, bytes, (size_t)length);
    if (length == 0) {
        close(stream->tool.errors);
        stream->tool.errors = -1;
    }
}

/* Returns whether it has ended. */
static bool read_from(struct stream *stream)
{
    char bytes[1 << 16];
    ssize_t length = read(stream->tool.output, bytes, sizeof bytes);
    bool has_ended = length == 0 || (length < 0 && errno != EAGAIN);
    if (length > 0)
        transcript_feed(&stream->transcript, bytes, (size_t)length, show, stream);
    if (length > 0 || has_ended)
        stream->all->heard_at = clock_now();
    read_complaint(stream);
    if (!has_ended)
        return false;
    stream->all->open--;
    stream->not_before = clock_now() + RESUME_PAUSE;
    bool has_failed = tool_wait(&stream->tool) != 0;
    stream->seems_whole |= !has_failed;
    /* A link that is kept for hours breaks now and then, though the log can be read. */
    if (has_failed && (stream->is_last_call || !stream->had_news))
        note_failure(stream, buffer_text(&stream->complaint));
    else if (stream->is_last_call)
        finish(stream);
    else
        stream->failures = 0;
    return true;
}

static bool pump_once(struct streams *streams, millis longest)
{
    struct pollfd watches[2 * MAX_AT_ONCE + 1] = {{interrupts_fd(), POLLIN, 0}};
    nfds_t count = 1;
    for (const struct stream *stream = streams->first; stream; stream = stream->next) {
        if (!stream->tool.pid)
            continue;
        watches[count++] = (struct pollfd){stream->tool.output, POLLIN, 0};
        watches[count++] = (struct pollfd){stream->tool.errors, POLLIN, 0};
    }
    poll(watches, count, (int)clock_earlier(clock_later(longest, 0), INT32_MAX));
    bool some_ended = false;
    for (struct stream *stream = streams->first; stream; stream = stream->next)
        some_ended |= stream->tool.pid && read_from(stream);
    return some_ended;
}

bool streams_pump(struct streams *streams, millis until)
{
    bool some_ended;
    do
        some_ended = pump_once(streams, until - clock_now());
    while (!some_ended && clock_now() < until && !interrupts_pending());
    return some_ended;
}

millis streams_heard_at(const struct streams *streams)
{
    return streams->heard_at;
}

bool streams_are_done(const struct streams *streams)
{
    for (const struct stream *stream = streams->first; stream; stream = stream->next)
        if (!stream->is_done)
            return false;
    return true;
}

void streams_free(struct streams *streams)
{
    for (struct stream *stream = streams->first; stream; stream = stream->next) {
        if (stream->tool.pid)
            tool_kill(&stream->tool);
        finish(stream);
    }
    chorus_free(streams->chorus);
    arena_free(&streams->arena);
    free(streams);
}
