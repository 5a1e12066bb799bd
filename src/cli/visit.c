#include "cli/visit.h"

#include "base/loop.h"
#include "base/net/connection.h"
#include "base/net/dial.h"

#include <errno.h>

enum {
    DIAL_TIMEOUT = 3000
};

struct visit {
    struct arena arena;
    uv_loop_t loop;
    const char *host, *place;
    struct message request;
    struct token token;
    struct dial *dial;
    struct connection *connection;
    struct timer *timer;
    json_t *answers, *missing;
    struct error error;
};

static void leave(struct visit *visit)
{
    dial_cancel(visit->dial);
    connection_close(visit->connection);
    timer_free(visit->timer);
}

static void give_up(struct visit *visit, enum error_kind kind, const char *why)
{
    error_set(&visit->error, kind, "cannot ask the job at %s: %s", visit->place, why);
    leave(visit);
}

static void on_opened(void *context)
{
    struct visit *visit = context;
    message_send(visit->connection, &(struct message){.kind = MESSAGE_CLIENT_HELLO});
    message_send(visit->connection, &visit->request);
}

static void on_frame(void *context, struct frame frame)
{
    struct visit *visit = context;
    struct message message;
    struct arena arena = {0};
    bool is_valid = message_decode(frame, &arena, &message);
    arena_free(&arena); /* no reply holds a failure */
    if (!is_valid) {
        give_up(visit, ERROR_INVALID,
                "what listens there is no coordinator; is it a parameter server?");
        return;
    }
    if (message.kind != MESSAGE_QUERY_REPLY && message.kind != MESSAGE_DONE) {
        give_up(visit, ERROR_NOT_FOUND, "it has ended");
        return;
    }
    json_t *json = json_loads(message.payload, JSON_ALLOW_NUL, NULL);
    if (message.kind == MESSAGE_DONE && *message.text) {
        give_up(visit, ERROR_INVALID, message.text);
    } else if (message.kind == MESSAGE_DONE) {
        json_array_extend(visit->missing, json);
        leave(visit);
    } else if (json_is_object(json)) {
        json_array_append(visit->answers, json);
    }
    json_decref(json);
}

static void on_end(void *context, enum session_step reason, int their_version)
{
    struct visit *visit = context;
    const char *objection =
        session_explain_error(&visit->arena, reason,
                              (struct session_peer){.host = visit->host, .version = their_version});
    if (objection || reason == SESSION_FOREIGN)
        give_up(visit, ERROR_INVALID, objection ? objection : "what listens there is not Longboat");
    else
        give_up(visit, ERROR_NOT_FOUND, "the connection closed");
}

static void on_dialled(void *context, int fd, int reason)
{
    static const struct connection_handlers handlers = {on_opened, on_frame, on_end};
    struct visit *visit = context;
    visit->dial = NULL;
    if (fd < 0)
        give_up(visit,
                reason == ECONNREFUSED        ? ERROR_NOT_FOUND
                : reason == DIAL_UNKNOWN_NAME ? ERROR_INVALID
                                              : ERROR_TIMED_OUT,
                dial_explain(reason));
    else
        visit->connection = connection_open(
            &visit->loop, (struct connection_request){fd, false, &visit->token, MAX_FRAME_TO_NODE,
                                                      &handlers, visit});
}

static void on_silence(void *context)
{
    give_up(context, ERROR_TIMED_OUT, "its coordinator does not answer");
}

json_t *visit(const struct job_address *address, struct message request, struct error *error)
{
    const struct endpoint *place = &address->coordinator;
    struct visit visit = {.request = request, .answers = json_array(), .missing = json_array()};
    visit.host = place->host;
    visit.place = endpoint_format(&visit.arena, place->host, place->port);
    token_make(&visit.token, address->token);
    uv_loop_init(&visit.loop);
    visit.timer = timer_new(&visit.loop, on_silence, &visit);
    timer_set(visit.timer, clock_now() + QUERY_TIMEOUT);
    visit.dial =
        dial_start(&visit.loop, (struct dial_request){place->host, place->port, DIAL_TIMEOUT,
                                                      &visit, NULL, on_dialled});
    uv_run(&visit.loop, UV_RUN_DEFAULT);
    uv_loop_close(&visit.loop);
    arena_free(&visit.arena);
    json_t *result = json_pack("{so so}", "answers", visit.answers, "missing", visit.missing);
    if (!visit.error.kind)
        return result;
    *error = visit.error;
    json_decref(result);
    return NULL;
}
