/* A node's connection to its coordinator. It finds the coordinator, or becomes it, and does so
 * again after each disconnection:
 *
 * - a job on one node hosts a coordinator of its own, with no socket;
 * - with an address, the launcher that can listen there hosts it, and the others connect;
 * - with etcd, the launcher that wins the election hosts it. */
#pragma once

#include "base/loop.h"
#include "rendezvous/member.h"

/* Only coordinator_client_start() and coordinator_client_close() may call one before they return.
 */
struct coordinator_client_handlers {
    /* `address` is this node's on the route to the coordinator. */
    void (*on_connected)(void *context, const char *address, int liveness_port);
    void (*on_message)(void *context, const struct message *message);
    void (*on_disconnected)(void *context);
    /* It will try again. */
    void (*on_connect_failed)(void *context, enum connect_failure failure, const char *text);
    /* It will not. */
    void (*on_given_up)(void *context, struct decision decision, const char *text);
    loop_callback *on_closed;
};

struct coordinator_client;

/* `identity` is this launcher's. */
struct coordinator_client *
coordinator_client_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                        const struct coordinator_client_handlers *handlers, void *context);

void coordinator_client_start(struct coordinator_client *client);
void coordinator_client_send(struct coordinator_client *client, const struct message *message);

/* Drops the connection and makes another. `knows_generation`: the node has been part of the job.
 * `must_not_host`: it must not take over the coordinator's address from another launcher. */
void coordinator_client_reconnect(struct coordinator_client *client, bool knows_generation,
                                  bool must_not_host);

/* Frees it and calls `on_closed`. A coordinator in this process that has ended the job first waits
 * for the other nodes to disconnect. */
void coordinator_client_close(struct coordinator_client *client);
