#include "supervise/watch/query_handlers.h"

#include "base/json.h"
#include "base/text.h"
#include "supervise/output/log_index.h"
#include "supervise/runner.h"
#include "supervise/watch/progress.h"
#include "supervise/watch/stack_reading.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Escaping at most doubles it. */
    EVENTS_AT_ONCE = MAX_QUERY_REPLY_BYTES / 2 - 1024
};

static json_t *answer_pulse(struct runner *runner, const json_t *question)
{
    const struct attempt *attempt = &runner->attempt;
    struct worker_activity activity =
        attempt->started ? attempt_activity(attempt, 0, attempt->started) : runner->last_activity;
    millis paused_at = runner->fsm.is_suspended ? clock_now() : runner->fsm.resumed_at;
    watchdog_note_query(&runner->watchdog, question);
    return progress_to_json(attempt, &activity, paused_at,
                            json_object_get(question, "beats") != NULL);
}

static json_t *answer_events(const struct supervisor_state *context, const json_t *question)
{
    struct arena arena = {0};
    const char *name = context->spec->name;
    const char *only = json_get_text(question, "only");
    json_int_t offset =
        json_integer_value(json_object_get(json_object_get(question, "offsets"), name));
    char *text = arena_alloc(&arena, EVENTS_AT_ONCE + 1, 1);
    bool is_asked = !*only || text_equal(only, name);
    ssize_t length = is_asked ? pread(context->events->copy, text, EVENTS_AT_ONCE, offset) : 0;
    /* A line that is too long to send is passed over. */
    char *end = strrchr(text, '\n');
    *(end ? end + 1 : text) = '\0';
    offset += end ? end + 1 - text : length > 0 ? length : 0;
    json_t *answer = json_pack("{ss so sI sb}", "name", name, "text", json_text(text), "offset",
                               offset, "more", length == EVENTS_AT_ONCE);
    arena_free(&arena);
    return answer;
}

struct held_answer {
    struct file_waiter waiter;
    json_t *answer;
    json_callback *reply;
    void *context;
};

static void release_answer(void *context, bool is_done)
{
    (void)is_done;
    struct held_answer *held = context;
    held->reply(held->context, held->answer);
    free(held);
}

/* Whoever has seen a state will find what led to it in the files, unless they are late. */
static void reply_after_writes(const struct supervisor_state *context, json_t *answer,
                               json_callback *reply, void *reply_context)
{
    struct held_answer *held = xcalloc(1, sizeof *held);
    *held = (struct held_answer){.waiter = {.callback = release_answer, .context = held},
                                 .answer = answer,
                                 .reply = reply,
                                 .context = reply_context};
    file_queue_flush(context->writes, &held->waiter);
}

void query_handle(void *context, enum query_kind topic, const json_t *question,
                  json_callback *reply, void *reply_context)
{
    struct runner *runner = context;
    if (topic == QUERY_STACKS)
        stack_reading_start(&runner->attempt, reply, reply_context);
    else if (topic == QUERY_STATUS)
        reply_after_writes(runner->supervisor, query_status(runner), reply, reply_context);
    else if (topic == QUERY_LOGS)
        log_index_query(runner->supervisor->log_index, question, reply, reply_context);
    else if (topic == QUERY_EVENTS)
        reply(reply_context, answer_events(runner->supervisor, question));
    else
        reply(reply_context,
              topic == QUERY_PROGRESS ? answer_pulse(runner, question) : json_object());
}
