#include "supervise/watch/query_client.h"

#include "base/json.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* A query or action that this node has sent, or a query that it has yet to answer. */
struct pending_query {
    LIST_ENTRY(pending_query) link;
    struct query_client *client; /* NULL once that is freed */
    int64_t id;
    bool is_action;
    enum query_kind kind;
    json_t *params, *answers, *missing;
    struct timer *timer; /* set while it waits for the coordinator */
    json_callback *done; /* NULL if it came from the coordinator */
    void *context;
};

struct query_client {
    uv_loop_t *loop;
    struct member *member;
    query_handler *handler;
    void *context;
    LIST_HEAD(, pending_query) pending;
    int64_t last_id;
};

static struct pending_query *pending_new(struct query_client *client, json_callback *done,
                                         void *context)
{
    struct pending_query *query = xcalloc(1, sizeof *query);
    *query = (struct pending_query){.client = client,
                                    .id = ++client->last_id,
                                    .answers = json_array(),
                                    .missing = json_array(),
                                    .done = done,
                                    .context = context};
    LIST_INSERT_HEAD(&client->pending, query, link);
    return query;
}

static void pending_free(struct pending_query *query)
{
    if (query->client)
        LIST_REMOVE(query, link);
    timer_free(query->timer);
    json_decref(query->params);
    json_decref(query->answers);
    json_decref(query->missing);
    free(query);
}

/* Frees it, and calls back. */
static void complete(struct pending_query *query, const char *error)
{
    json_t *result =
        error ? json_pack("{so}", "error", json_text(error))
              : json_pack("{sO sO}", "answers", query->answers, "missing", query->missing);
    json_callback *done = query->done;
    void *context = query->context;
    pending_free(query);
    done(context, result);
}

static void on_own_answer(void *context, json_t *answer)
{
    struct pending_query *query = context;
    if (!query->client) {
        json_decref(answer);
        pending_free(query);
        return;
    }
    if (query->done) {
        json_array_append_new(query->answers, answer);
        complete(query, NULL);
        return;
    }
    struct arena arena = {0};
    const char *text = json_finish(answer, &arena);
    member_send(query->client->member,
                (struct message){.kind = MESSAGE_QUERY_REPLY,
                                 .request_id = query->id,
                                 .payload = strlen(text) <= MAX_QUERY_REPLY_BYTES ? text : "{}"});
    arena_free(&arena);
    pending_free(query);
}

static void answer_locally(struct pending_query *query)
{
    struct query_client *client = query->client;
    timer_free(query->timer);
    query->timer = NULL;
    client->handler(client->context, query->kind, query->params, on_own_answer, query);
}

/* An action fails, but a query can still be answered for this node. */
static void go_on_without_coordinator(struct pending_query *query, const char *why)
{
    if (query->is_action) {
        complete(query, why);
        return;
    }
    struct arena arena = {0};
    json_array_clear(query->answers);
    json_array_append_new(query->missing,
                          json_text(arena_printf(&arena, "any other node (%s)", why)));
    arena_free(&arena);
    answer_locally(query);
}

static void on_timeout(void *context)
{
    go_on_without_coordinator(context, "the coordinator does not answer");
}

static bool send_to_coordinator(struct pending_query *query, struct message message)
{
    struct query_client *client = query->client;
    message.request_id = query->id;
    if (!member_send(client->member, message))
        return false;
    query->timer = timer_new(client->loop, on_timeout, query);
    timer_set(query->timer, clock_now() + QUERY_TIMEOUT);
    return true;
}

void query_client_send(struct query_client *client, enum query_kind kind, const json_t *params,
                       bool local_only, json_callback *done, void *context)
{
    struct pending_query *query = pending_new(client, done, context);
    query->kind = kind;
    query->params = json_deep_copy(params);
    bool is_only_node = !client->member->node_timeout;
    if (local_only || is_only_node) {
        answer_locally(query);
        return;
    }
    struct arena arena = {0};
    struct message message = {.kind = MESSAGE_QUERY,
                              .value = (int)kind,
                              .payload = json_finish(json_incref(query->params), &arena)};
    if (!send_to_coordinator(query, message))
        go_on_without_coordinator(query, "there is no coordinator at present");
    arena_free(&arena);
}

void query_client_send_action(struct query_client *client, enum control_action action,
                              json_callback *done, void *context)
{
    struct pending_query *query = pending_new(client, done, context);
    query->is_action = true;
    if (!send_to_coordinator(query,
                             (struct message){.kind = MESSAGE_CONTROL, .value = (int)action}))
        complete(query, "the job is waiting for its coordinator");
}

static void receive_reply(struct pending_query *query, const struct message *message)
{
    json_t *json = json_loads(message->payload, JSON_ALLOW_NUL, NULL);
    if (message->kind == MESSAGE_QUERY_REPLY && json_is_object(json))
        json_array_append(query->answers, json);
    if (message->kind == MESSAGE_DONE) {
        json_array_extend(query->missing, json);
        if (*message->text)
            go_on_without_coordinator(query, message->text);
        else
            complete(query, NULL);
    }
    json_decref(json);
}

void query_client_receive(struct query_client *client, const struct message *message)
{
    if (message->kind == MESSAGE_QUERY) {
        struct pending_query *query = pending_new(client, NULL, NULL);
        query->id = message->request_id;
        query->kind = (enum query_kind)message->value;
        query->params = json_loads(message->payload, 0, NULL);
        answer_locally(query);
        return;
    }
    struct pending_query *query = LIST_FIRST(&client->pending);
    while (query && !(query->timer && query->id == message->request_id))
        query = LIST_NEXT(query, link);
    if (query)
        receive_reply(query, message);
}

struct query_client *query_client_new(uv_loop_t *loop, struct member *member,
                                      query_handler *handler, void *context)
{
    struct query_client *client = xcalloc(1, sizeof *client);
    *client = (struct query_client){
        .loop = loop, .member = member, .handler = handler, .context = context};
    return client;
}

void query_client_free(struct query_client *client)
{
    for (struct pending_query *query = LIST_FIRST(&client->pending), *next; query; query = next) {
        next = LIST_NEXT(query, link);
        query->client = NULL;
        /* With no reply, a command sees its connection close, as it does when the job has ended.
         * The others are still with their handlers, and on_own_answer() frees them. */
        if (query->timer)
            pending_free(query);
    }
    free(client);
}
