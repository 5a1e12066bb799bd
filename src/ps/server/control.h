/* Serves a server's control connections on its event loop. Barrier requests go to the barrier state
 * machine, and an admin request is handed on together with its connection. */
#pragma once

#include "base/loop.h"
#include "base/net/connection.h"
#include "ps/server/save_tracker.h"
#include "ps/wire/control_conn.h"

/* An admin request on its way through a queue. */
struct admin_task {
    struct admin_request request;
    struct control_conn conn; /* to the requester; closed for a periodic save */
    struct arena arena;
    void *context; /* for whoever queues it */
};

struct admin_task *admin_task_new(void);
void admin_task_free(struct admin_task *task);

struct control_service_config {
    uv_loop_t *loop;
    struct save_tracker *tracker;
    /* Takes over the task. */
    void (*on_admin_task)(void *context, struct admin_task *task);
    void *context;
};

struct control_service;

struct control_service *control_service_open(struct control_service_config config);
/* Takes over a connection whose handshake is done. */
void control_service_add(struct control_service *service, struct connection *connection);
/* Calls back when no connection is left, or after `grace`. */
void control_service_drain(struct control_service *service, millis grace, loop_callback *done,
                           void *context);
void control_service_close(struct control_service *service);

/* Passes on which workers have exited. From any thread, until the service is closed. `context` is
 * the service. */
void control_service_on_job_info(void *context, const struct launcher_job_info *job_info);
