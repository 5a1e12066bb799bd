/* A node's connection to its coordinator. It finds the coordinator, or becomes it, and does so
 * again after each disconnection:
 *
 * - a job on one node hosts a coordinator of its own, with no socket;
 * - with an address, the launcher that can listen there hosts it, and the others connect;
 * - with etcd, the launcher that wins the election hosts it. */
#pragma once

#include "base/loop.h"
#include "rendezvous/member.h"

struct coordinator_client;

/* It gives `member` its messages and the state of its connection, and calls `on_input` after each.
 * Of the functions below, only those that start and close it may call back before they return. */
struct coordinator_client *coordinator_client_open(uv_loop_t *loop, const struct job_spec *spec,
                                                   struct member *member, loop_callback *on_input,
                                                   loop_callback *on_closed, void *context);

void coordinator_client_start(struct coordinator_client *client);
void coordinator_client_send(struct coordinator_client *client, const struct message *message);

/* Drops the connection and makes another, unless the member has finished. */
void coordinator_client_reconnect(struct coordinator_client *client);

/* Frees it and calls `on_closed`. A coordinator in this process that has ended the job first waits
 * for the other nodes to disconnect. */
void coordinator_client_close(struct coordinator_client *client);
