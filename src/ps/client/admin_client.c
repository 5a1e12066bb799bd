#include "ps/client/admin_client.h"

#include "base/log.h"

#include <poll.h>
#include <stdio.h>

enum {
    /* More failures suggest that this very request kills the server. */
    MAX_TRIES = 3
};

bool admin_call_send(struct admin_call *call, struct error *error)
{
    if (!server_connect_control(call->servers, call->server, &call->conn, error)) {
        /* Connecting has used up its own retries, so no caller is to add more. */
        if (error->kind == ERROR_UNAVAILABLE)
            error->kind = ERROR_TIMED_OUT;
        return false;
    }
    control_conn_send(&call->conn, admin_request_to_json(*call->request));
    return true;
}

/* A prepare changes no table until its commit. */
static bool is_idempotent(const struct admin_request *request)
{
    return request->is_prepare || request->kind == ADMIN_LOAD || request->kind == ADMIN_DESCRIBE ||
           (request->kind == ADMIN_SAVE && request->mode == SAVE_CHECKPOINT);
}

json_t *admin_call_await(struct admin_call *call, struct long_wait *wait, struct error *error)
{
    static const char *const verbs[] = {"save", "load", "shrink", "clear", "answer"};
    char what[64];
    if (call->request->is_prepare)
        snprintf(what, sizeof what, "server %zu to %s", call->server, verbs[call->request->kind]);
    else
        snprintf(what, sizeof what, "the servers to %s", verbs[call->request->kind]);
    json_t *response;
    for (int tries = 1; !(response = control_conn_await(&call->conn, wait, what, error)); tries++)
        if (call->conn.fd >= 0 || tries == MAX_TRIES || !is_idempotent(call->request) ||
            !admin_call_send(call, error))
            return NULL;
    if (result_from_json(response, error))
        return response;
    json_decref(response);
    return NULL;
}

/* NULL on failure. */
static json_t *round_trip(const struct server_list *servers, size_t server,
                          const struct admin_request *request, struct long_wait *wait,
                          struct error *error)
{
    struct admin_call call = {
        .servers = servers, .server = server, .request = request, .conn = NO_CONTROL_CONN};
    json_t *response = admin_call_send(&call, error) ? admin_call_await(&call, wait, error) : NULL;
    control_conn_close(&call.conn);
    return response;
}

bool admin_run(const struct server_list *servers, struct admin_request request, millis timeout,
               struct error *error)
{
    struct long_wait wait = wait_begin(timeout);
    size_t coordinator = request.is_solo ? (size_t)request.requester : 0;
    json_t *response;
    while (!(response = round_trip(servers, coordinator, &request, &wait, error))) {
        if (error->kind != ERROR_UNAVAILABLE || wait_timed_out(&wait))
            return false;
        if (wait_should_log(&wait))
            log_info("waiting, since %s", error->message);
        poll(NULL, 0, WAIT_SLICE_MS);
        if (!wait_may_continue(error))
            return false;
    }
    json_decref(response);
    return true;
}

bool admin_describe(const struct server_list *servers, size_t server, struct resume_report *report,
                    struct arena *arena, struct error *error)
{
    struct long_wait wait = wait_begin(servers->timeout);
    json_t *response =
        round_trip(servers, server, &(struct admin_request){.kind = ADMIN_DESCRIBE}, &wait, error);
    if (!response)
        return false;
    bool ok = resume_report_from_json(response, report, arena);
    json_decref(response);
    if (!ok)
        return fail_for_server(servers, server, error, ERROR_FAILED, "it sent an invalid response");
    return true;
}
