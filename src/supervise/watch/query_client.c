#include "supervise/watch/query_client.h"

#include "base/json.h"

#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

/* A question of ours, or one that we owe an answer to. */
struct errand {
    LIST_ENTRY(errand) neighbours;
    struct query_client *query_client; /* NULL once that is gone */
    millis stamp;
    int topic; /* -1 for an order */
    json_t *question, *answers, *missing;
    struct timer *timer;
    json_callback *done; /* NULL if it came from the coordinator */
    void *context;
};

struct query_client {
    uv_loop_t *loop;
    struct member *member;
    answerer *answer;
    void *context;
    LIST_HEAD(, errand) sent, being_answered;
    millis count;
};

static struct errand *errand_new(struct query_client *query_client, int topic,
                                 const json_t *question, json_callback *done, void *context)
{
    struct errand *errand = xcalloc(1, sizeof *errand);
    *errand = (struct errand){.query_client = query_client,
                              .stamp = ++query_client->count,
                              .topic = topic,
                              .question = json_deep_copy(question),
                              .answers = json_array(),
                              .missing = json_array(),
                              .done = done,
                              .context = context};
    return errand;
}

static void tell_result(struct errand *errand, const char *error)
{
    json_callback *done = errand->done;
    errand->done = NULL;
    if (done)
        done(errand->context,
             error ? json_pack("{so}", "error", json_text(error))
                   : json_pack("{sO sO}", "answers", errand->answers, "missing", errand->missing));
}

/* Take it off its list first. */
static void finish(struct errand *errand, const char *error)
{
    tell_result(errand, error);
    timer_free(errand->timer);
    json_decref(errand->question);
    json_decref(errand->answers);
    json_decref(errand->missing);
    free(errand);
}

static void send_answer(const struct errand *errand, json_t *answer)
{
    struct arena arena = {0};
    const char *text = json_finish(answer, &arena);
    member_send(errand->query_client->member,
                (struct message){.kind = MESSAGE_QUERY_REPLY,
                                 .request_id = errand->stamp,
                                 .payload = strlen(text) <= MAX_QUERY_REPLY_BYTES ? text : "{}"});
    arena_free(&arena);
}

static void on_own_answer(void *context, json_t *answer)
{
    struct errand *errand = context;
    if (errand->query_client)
        LIST_REMOVE(errand, neighbours);
    if (errand->query_client && !errand->done)
        send_answer(errand, answer);
    else
        json_array_append_new(errand->answers, answer);
    finish(errand, NULL);
}

static void answer_here(struct errand *errand)
{
    struct query_client *query_client = errand->query_client;
    timer_free(errand->timer);
    errand->timer = NULL;
    LIST_INSERT_HEAD(&query_client->being_answered, errand, neighbours);
    query_client->answer(query_client->context, (enum query_kind)errand->topic, errand->question,
                         on_own_answer, errand);
}

/* The user can still be told about this node. */
static void do_without_others(struct errand *errand, const char *why)
{
    struct arena arena = {0};
    if (errand->topic < 0) {
        finish(errand, why);
        return;
    }
    json_array_clear(errand->answers);
    if (errand->query_client->member->node_timeout)
        json_array_append_new(errand->missing,
                              json_text(arena_printf(&arena, "any other node (%s)", why)));
    arena_free(&arena);
    answer_here(errand);
}

static void on_silence(void *context)
{
    struct errand *errand = context;
    LIST_REMOVE(errand, neighbours);
    do_without_others(errand, "the coordinator does not answer");
}

static bool send_off(struct errand *errand, struct message message)
{
    struct query_client *query_client = errand->query_client;
    message.request_id = errand->stamp;
    if (!member_send(query_client->member, message))
        return false;
    LIST_INSERT_HEAD(&query_client->sent, errand, neighbours);
    errand->timer = timer_new(query_client->loop, on_silence, errand);
    timer_set(errand->timer, clock_now() + QUERY_TIMEOUT);
    return true;
}

void query_client_send(struct query_client *query_client, enum query_kind topic,
                       const json_t *question, bool alone, json_callback *done, void *context)
{
    struct arena arena = {0};
    struct errand *errand = errand_new(query_client, (int)topic, question, done, context);
    if (alone || !query_client->member->node_timeout)
        answer_here(errand);
    else if (!send_off(errand, (struct message){
                                   .kind = MESSAGE_QUERY,
                                   .value = (int)topic,
                                   .payload = json_finish(json_incref(errand->question), &arena)}))
        do_without_others(errand, "there is no coordinator at present");
    arena_free(&arena);
}

bool query_client_send_action(struct query_client *query_client, enum control_action order,
                              json_callback *done, void *context)
{
    struct errand *errand = errand_new(query_client, -1, NULL, done, context);
    if (send_off(errand, (struct message){.kind = MESSAGE_CONTROL, .value = (int)order}))
        return true;
    errand->done = NULL;
    finish(errand, NULL);
    return false;
}

static void take_question(struct query_client *query_client, const struct message *message)
{
    struct errand *errand = errand_new(query_client, message->value, NULL, NULL, NULL);
    errand->stamp = message->request_id;
    errand->question = json_loads(message->payload, 0, NULL);
    answer_here(errand);
}

static void take_reply(struct errand *errand, const struct message *message)
{
    json_t *json = json_loads(message->payload, JSON_ALLOW_NUL, NULL);
    if (message->kind == MESSAGE_QUERY_REPLY && json_is_object(json))
        json_array_append(errand->answers, json);
    if (message->kind == MESSAGE_DONE) {
        json_array_extend(errand->missing, json);
        LIST_REMOVE(errand, neighbours);
        if (*message->text)
            do_without_others(errand, message->text);
        else
            finish(errand, NULL);
    }
    json_decref(json);
}

void query_client_receive(struct query_client *query_client, const struct message *message)
{
    struct errand *errand = LIST_FIRST(&query_client->sent);
    while (errand && errand->stamp != message->request_id)
        errand = LIST_NEXT(errand, neighbours);
    if (message->kind == MESSAGE_QUERY)
        take_question(query_client, message);
    else if (errand)
        take_reply(errand, message);
}

struct query_client *query_client_new(uv_loop_t *loop, struct member *member, answerer *answer,
                                      void *context)
{
    struct query_client *query_client = xcalloc(1, sizeof *query_client);
    *query_client = (struct query_client){loop, member, answer, context};
    return query_client;
}

void query_client_free(struct query_client *query_client)
{
    /* With no word, whoever asked sees the line close, as it does when the job has ended. */
    for (struct errand *errand = LIST_FIRST(&query_client->sent), *next; errand; errand = next) {
        next = LIST_NEXT(errand, neighbours);
        errand->done = NULL;
        finish(errand, NULL);
    }
    for (struct errand *errand = LIST_FIRST(&query_client->being_answered); errand;
         errand = LIST_NEXT(errand, neighbours)) {
        errand->query_client = NULL;
        errand->done = NULL;
    }
    free(query_client);
}
