#include "supervise/watch/query_handlers.h"

#include "base/json.h"
#include "supervise/output/log_index.h"
#include "supervise/runner.h"
#include "supervise/watch/progress.h"
#include "supervise/watch/stack_reading.h"
#include "supervise/watch/status.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Escaping at most doubles it. */
    MAX_EVENT_CHUNK_BYTES = MAX_QUERY_REPLY_BYTES / 2 - 1024
};

static json_t *answer_progress(struct runner *runner, const json_t *params)
{
    const struct attempt *attempt = &runner->attempt;
    struct worker_activity activity =
        attempt->started ? attempt_activity(attempt, 0, attempt->started) : runner->last_activity;
    millis paused_at = runner->fsm.is_suspended ? clock_now() : runner->fsm.resumed_at;
    watchdog_note_query(&runner->watchdog, params);
    return progress_to_json(attempt, &activity, paused_at,
                            json_object_get(params, "beats") != NULL);
}

/* The whole lines from this node's offset on. A query with no "offsets" gets only the name. */
static json_t *answer_events(const struct supervisor_state *supervisor, const json_t *params)
{
    const char *name = supervisor->spec->name;
    const json_t *offsets = json_object_get(params, "offsets");
    if (!offsets)
        return json_pack("{ss}", "name", name);
    json_int_t offset = json_integer_value(json_object_get(offsets, name));
    char *text = xcalloc(MAX_EVENT_CHUNK_BYTES + 1, 1);
    ssize_t length = pread(supervisor->events->copy, text, MAX_EVENT_CHUNK_BYTES, offset);
    char *newline = strrchr(text, '\n');
    if (newline) {
        newline[1] = '\0';
        offset += newline + 1 - text;
    } else if (length > 0) { /* a line that is too long to send is skipped */
        *text = '\0';
        offset += length;
    }
    json_t *answer =
        json_pack("{ss so so sI sb}", "name", name, "dir", json_text(supervisor->dirs->own), "text",
                  json_text(text), "offset", offset, "more", length == MAX_EVENT_CHUNK_BYTES);
    free(text);
    return answer;
}

struct deferred_answer {
    struct file_waiter waiter;
    json_t *answer;
    json_callback *reply;
    void *context;
};

static void on_writes_flushed(void *context, bool is_done)
{
    (void)is_done;
    struct deferred_answer *deferred = context;
    deferred->reply(deferred->context, deferred->answer);
    free(deferred);
}

/* The answer waits for queued writes, so that whoever has seen a state finds the events that led to
 * it on disk, unless the disk is slow. */
static void answer_status(struct runner *runner, json_callback *reply, void *reply_context)
{
    struct arena arena = {0};
    struct node_status status = node_status_collect(runner, &arena);
    struct deferred_answer *deferred = xcalloc(1, sizeof *deferred);
    *deferred =
        (struct deferred_answer){.waiter = {.callback = on_writes_flushed, .context = deferred},
                                 .answer = node_status_to_json(&status),
                                 .reply = reply,
                                 .context = reply_context};
    arena_free(&arena);
    file_queue_flush(runner->supervisor->writes, &deferred->waiter);
}

void query_handle(void *context, enum query_kind kind, const json_t *params, json_callback *reply,
                  void *reply_context)
{
    struct runner *runner = context;
    if (kind == QUERY_STACKS)
        stack_reading_start(&runner->attempt, reply, reply_context);
    else if (kind == QUERY_STATUS)
        answer_status(runner, reply, reply_context);
    else if (kind == QUERY_LOGS)
        log_index_query(runner->supervisor->log_index, params, reply, reply_context);
    else if (kind == QUERY_EVENTS)
        reply(reply_context, answer_events(runner->supervisor, params));
    else if (kind == QUERY_PROGRESS)
        reply(reply_context, answer_progress(runner, params));
    else
        reply(reply_context, json_object());
}
