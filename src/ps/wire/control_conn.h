/* A control connection: JSON messages in encrypted frames, for a thread that may block. A data
 * connection begins as one too, for its handshake. */
#pragma once

#include "base/json.h"
#include "base/net/session.h"
#include "ps/wire/data_conn.h"
#include "ps/wire/long_wait.h"

struct control_conn {
    int fd; /* -1 for none */
    struct session session;
};

#define NO_CONTROL_CONN ((struct control_conn){.fd = -1})

/* Takes over a socket whose handshake is done. */
struct control_conn control_conn_adopt(int fd, const struct cipher *cipher);
void control_conn_close(struct control_conn *conn);

/* Lets the kernel find out, within a few minutes, that the other machine is gone. */
void socket_keep_alive(int fd);

/* Flushes the session's output, and waits up to `timeout` for its next step. TRANSFER_BROKEN leaves
 * the reason in errno. */
enum transfer_status control_conn_step(struct control_conn *conn, millis timeout,
                                       enum session_step *step, struct frame *frame);

/* Takes over `message`. A failure shows in the next receive. */
void control_conn_send(struct control_conn *conn, json_t *message);
enum transfer_status control_conn_receive(struct control_conn *conn, millis timeout,
                                          json_t **message);

/* Receives one message. NULL if the wait ends, or if the connection breaks, which closes it. `what`
 * names the awaited event in messages. */
json_t *control_conn_await(struct control_conn *conn, struct long_wait *wait, const char *what,
                           struct error *error);
