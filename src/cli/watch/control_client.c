#include "cli/watch/control_client.h"

#include "base/buffer.h"
#include "base/json.h"
#include "base/log.h"
#include "base/loop.h"
#include "base/net/connection.h"
#include "base/net/dial.h"
#include "base/net/unix_socket.h"
#include "rendezvous/message.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    READ_BYTES = 64 * 1024,
    LOG_WAIT_AFTER = 3000,
    /* The launcher may wait in vain for its coordinator, and then read its own workers' stacks. */
    LAUNCHER_TIMEOUT = QUERY_TIMEOUT + QUERY_NODE_TIMEOUT,
    CONNECT_TIMEOUT = 3000,
};

/* The control socket: one line of JSON each way. */

bool control_client_can_connect(const char *control)
{
    int fd = unix_socket_connect(control);
    if (fd >= 0)
        close(fd);
    return fd >= 0 || errno == EAGAIN;
}

static bool wait_until_ready(int fd, short events, struct error *error)
{
    struct pollfd wanted = {.fd = fd, .events = events};
    if (poll(&wanted, 1, LOG_WAIT_AFTER) != 0)
        return true;
    log_info("waiting for the job to answer");
    if (poll(&wanted, 1, LAUNCHER_TIMEOUT - LOG_WAIT_AFTER) != 0)
        return true;
    return fail(error, ERROR_TIMED_OUT,
                "the job's launcher did not answer within %g s; it may be stopped",
                clock_seconds(LAUNCHER_TIMEOUT));
}

/* NULL on a timeout, or if the launcher goes away. */
static json_t *exchange(int fd, const char *request, struct buffer *response, struct error *error)
{
    char bytes[READ_BYTES];
    ssize_t length = 1;
    while (*request && length > 0) {
        if (!wait_until_ready(fd, POLLOUT, error))
            return NULL;
        length = send(fd, request, strlen(request), MSG_NOSIGNAL);
        request += length > 0 ? length : 0;
    }
    while (length > 0) {
        if (!wait_until_ready(fd, POLLIN, error))
            return NULL;
        length = recv(fd, bytes, sizeof bytes, 0);
        buffer_append(response, bytes, length > 0 ? (size_t)length : 0);
    }
    json_t *result = json_loads(buffer_text(response), JSON_ALLOW_NUL, NULL);
    if (!result)
        error_set(error, ERROR_NOT_FOUND, "the job has ended");
    return result;
}

static json_t *call_launcher(const char *control, const char *request, struct error *error)
{
    int fd = unix_socket_connect(control);
    if (fd < 0 && (errno == ENOENT || errno == ECONNREFUSED))
        error_set(error, ERROR_NOT_FOUND, "the job has ended");
    else if (fd < 0 && errno == EACCES)
        error_set(
            error, ERROR_INVALID,
            "that job is another user's; only its owner, or a holder of its token, may reach it");
    else if (fd < 0)
        error_set(error, ERROR_FAILED, "cannot reach the job's launcher in %s: %s", control,
                  strerror(errno));
    if (fd < 0)
        return NULL;
    struct buffer response = {0};
    json_t *result = exchange(fd, request, &response, error);
    close(fd);
    buffer_free(&response);
    if (!json_object_get(result, "error"))
        return result;
    error_set(error, ERROR_FAILED, "%s", json_get_text(result, "error"));
    json_decref(result);
    return NULL;
}

/* The coordinator: a MESSAGE_QUERY_REPLY from each node, and then MESSAGE_DONE. */

struct coordinator_call {
    struct arena arena;
    uv_loop_t loop;
    struct endpoint endpoint;
    struct message request;
    struct token token;
    struct dial *dial;
    struct connection *connection;
    struct timer *timer;
    json_t *answers, *missing;
    struct error error;
};

/* The loop then has nothing left to do, and returns. */
static void end_call(struct coordinator_call *call)
{
    dial_cancel(call->dial);
    connection_close(call->connection);
    timer_free(call->timer);
}

static void fail_call(struct coordinator_call *call, enum error_kind kind, const char *why)
{
    error_set(&call->error, kind, "cannot ask the job at %s: %s",
              endpoint_format(&call->arena, call->endpoint.host, call->endpoint.port), why);
    end_call(call);
}

static void on_opened(void *context)
{
    struct coordinator_call *call = context;
    message_send(call->connection, &(struct message){.kind = MESSAGE_CLIENT_HELLO});
    message_send(call->connection, &call->request);
}

static void on_frame(void *context, struct frame frame)
{
    struct coordinator_call *call = context;
    struct message message;
    if (!message_decode(frame, &call->arena, &message)) {
        fail_call(call, ERROR_INVALID,
                  "what listens there is no coordinator; is it a parameter server?");
        return;
    }
    if (message.kind != MESSAGE_QUERY_REPLY && message.kind != MESSAGE_DONE) {
        fail_call(call, ERROR_NOT_FOUND, "it has ended");
        return;
    }
    json_t *json = json_loads(message.payload, JSON_ALLOW_NUL, NULL);
    if (message.kind == MESSAGE_DONE && *message.text) {
        fail_call(call, ERROR_INVALID, message.text);
    } else if (message.kind == MESSAGE_DONE) {
        json_array_extend(call->missing, json);
        end_call(call);
    } else if (json_is_object(json)) {
        json_array_append(call->answers, json);
    }
    json_decref(json);
}

static void on_ended(void *context, enum session_step reason, int their_version)
{
    struct coordinator_call *call = context;
    struct session_peer peer = {.host = call->endpoint.host, .version = their_version};
    const char *why = session_explain_error(&call->arena, reason, peer);
    if (why)
        fail_call(call, ERROR_INVALID, why);
    else if (reason == SESSION_FOREIGN)
        fail_call(call, ERROR_INVALID, "what listens there is not Longboat");
    else
        fail_call(call, ERROR_NOT_FOUND, "the connection closed");
}

static void on_dialled(void *context, int fd, int reason)
{
    static const struct connection_handlers handlers = {
        .opened = on_opened, .received = on_frame, .ended = on_ended};
    struct coordinator_call *call = context;
    call->dial = NULL;
    if (fd >= 0)
        call->connection = connection_open(
            &call->loop, (struct connection_request){.fd = fd,
                                                     .token = &call->token,
                                                     .max_frame_bytes = MAX_FRAME_TO_NODE,
                                                     .handlers = &handlers,
                                                     .context = call});
    else if (reason == ECONNREFUSED)
        fail_call(call, ERROR_NOT_FOUND, dial_explain(reason));
    else
        fail_call(call, reason == DIAL_UNKNOWN_NAME ? ERROR_INVALID : ERROR_TIMED_OUT,
                  dial_explain(reason));
}

static void on_timeout(void *context)
{
    fail_call(context, ERROR_TIMED_OUT, "its coordinator does not answer");
}

static json_t *call_coordinator(const struct job_address *address, struct message request,
                                struct error *error)
{
    struct coordinator_call call = {.endpoint = address->coordinator,
                                    .request = request,
                                    .answers = json_array(),
                                    .missing = json_array()};
    token_make(&call.token, address->token);
    uv_loop_init(&call.loop);
    call.timer = timer_new(&call.loop, on_timeout, &call);
    timer_set(call.timer, clock_now() + QUERY_TIMEOUT);
    call.dial = dial_start(&call.loop, (struct dial_request){.host = call.endpoint.host,
                                                             .port = call.endpoint.port,
                                                             .timeout = CONNECT_TIMEOUT,
                                                             .context = &call,
                                                             .done = on_dialled});
    uv_run(&call.loop, UV_RUN_DEFAULT);
    uv_loop_close(&call.loop);
    arena_free(&call.arena);
    json_t *result = json_pack("{so so}", "answers", call.answers, "missing", call.missing);
    if (!call.error.kind)
        return result;
    *error = call.error;
    json_decref(result);
    return NULL;
}

json_t *control_client_call(const struct job_address *address, struct control_request request,
                            struct error *error)
{
    struct arena arena = {0};
    struct message message = {.kind = request.action ? MESSAGE_CONTROL : MESSAGE_QUERY,
                              .value = request.action ? (int)*request.action : (int)request.query};
    json_t *params = request.params ? json_deep_copy(request.params) : json_object(), *reply;
    if (address->control) {
        json_t *json = json_pack("{si so sb}", request.action ? "action" : "query", message.value,
                                 "params", params, "local_only", request.local_only);
        reply = call_launcher(address->control,
                              arena_printf(&arena, "%s\n", json_finish(json, &arena)), error);
    } else {
        message.payload = json_finish(params, &arena);
        reply = call_coordinator(address, message, error);
    }
    /* A node is no less missing because its description is damaged. */
    json_t *given = json_object_get(reply, "missing"), *missing = json_array();
    for (size_t i = 0; i < json_array_size(given); i++) {
        const char *node = json_string_value(json_array_get(given, i));
        json_array_append_new(missing, json_text(node ? node : "a node"));
    }
    json_object_set_new(reply, "missing", missing);
    arena_free(&arena);
    return reply;
}
