/* A node's way to its coordinator: finding it or becoming it, and again after each hang-up. */
#pragma once

#include "base/loop.h"
#include "rendezvous/member.h"

/* Only coordinator_client_start() and coordinator_client_close() call any of them at once. */
struct coordinator_client_handlers {
    /* `address` is this node's on the route to the coordinator. */
    void (*connected)(void *context, const char *address, int liveness_port);
    void (*received)(void *context, const struct message *message);
    void (*disconnected)(void *context);
    /* Why there is no connection yet. */
    void (*hindered)(void *context, enum obstacle obstacle, const char *text);
    /* There will be none. */
    void (*failed)(void *context, struct decision decision, const char *text);
    loop_callback *closed;
};

struct coordinator_client;

/* `identity` tells this launcher from all others. */
struct coordinator_client *
coordinator_client_open(uv_loop_t *loop, const struct job_spec *spec, int64_t identity,
                        const struct coordinator_client_handlers *handlers, void *context);

void coordinator_client_start(struct coordinator_client *coordinator_client);
void coordinator_client_send(struct coordinator_client *coordinator_client,
                             const struct message *message);

/* Drops the connection and seeks another. `is_veteran`: the node knows of some generation.
 * `only_dials`: it must not take over the coordinator's address from another launcher. */
void coordinator_client_hang_up(struct coordinator_client *coordinator_client, bool is_veteran,
                                bool only_dials);

/* Lets a coordinator in this process see the other nodes off, frees the uplink and calls `closed`.
 */
void coordinator_client_close(struct coordinator_client *coordinator_client);
