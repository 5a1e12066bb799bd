/* Sends an admin request (save, load, shrink, clear) on a control connection of its own. */
#pragma once

#include "ps/client/connect.h"
#include "ps/wire/control_message.h"

struct admin_call {
    const struct server_list *servers;
    size_t server;
    const struct admin_request *request;
    struct control_conn conn;
};

bool admin_call_send(struct admin_call *call, struct error *error);

/* The response, or NULL on failure. If the connection breaks, an idempotent request is sent
 * again. */
json_t *admin_call_await(struct admin_call *call, struct long_wait *wait, struct error *error);

/* Has server 0 run the request on all servers. While one of them is stopping, it retries until that
 * one's successor is up. */
bool admin_run(const struct server_list *servers, struct admin_request request, millis timeout,
               struct error *error);

/* Gets one server's resume report. */
bool admin_describe(const struct server_list *servers, size_t server, struct resume_report *report,
                    struct arena *arena, struct error *error);
