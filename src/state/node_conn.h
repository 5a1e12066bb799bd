/* A connection to another node's memory: a data connection, always encrypted, for a thread that may
 * block. It carries a message, and then the bytes that this announces. A call fails once nothing
 * has moved for ten seconds, or if the thread's waits are cancelled. */
#pragma once

#include "base/net/connection.h"
#include "ps/wire/data_conn.h"
#include "state/message.h"

bool node_conn_connect(struct data_conn *conn, const char *address, const struct token *token,
                       struct error *error);
/* The other end. It takes over the connection, whose first frame is `hello`. */
bool node_conn_accept(struct data_conn *conn, struct connection *connection, struct frame hello);

bool node_conn_send(struct data_conn *conn, const struct state_message *message,
                    struct error *error);
/* A message with a `text` is a refusal, and fails. */
bool node_conn_receive(struct data_conn *conn, struct state_message *message, struct arena *arena,
                       struct error *error);

bool node_conn_send_file(struct data_conn *conn, int fd, uint64_t at, uint64_t length,
                         struct error *error);
/* Into `memory`, or if that is NULL into `fd`, from its start. */
bool node_conn_receive_bytes(struct data_conn *conn, char *memory, int fd, uint64_t length,
                             struct error *error);
