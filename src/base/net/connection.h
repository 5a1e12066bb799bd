/* An authenticated, encrypted connection that carries frames: a session (session.h) on a
 * non-blocking TCP socket and the event loop. */
#pragma once

#include "base/loop.h"
#include "base/net/session.h"

/* Any of them may close the connection. None is called from within a function below. */
struct connection_handlers {
    void (*opened)(void *context); /* optional */
    void (*received)(void *context, struct frame frame);
    /* Must close it. `reason` is SESSION_WANTS_MORE if the connection just ended. */
    void (*ended)(void *context, enum session_step reason, int their_version);
};

struct connection_request {
    int fd; /* which the connection takes over */
    bool is_server;
    const struct token *token;
    size_t max_frame_bytes; /* that it accepts */
    const struct connection_handlers *handlers;
    void *context;
};

struct connection;

struct connection *connection_open(uv_loop_t *loop, struct connection_request request);
void connection_send(struct connection *connection, struct frame frame);
int connection_socket(const struct connection *connection);
void connection_redirect(struct connection *connection, const struct connection_handlers *handlers,
                         void *context);
/* Frees it, and leaves its socket and its keys to the caller. The other side must be waiting. */
int connection_release(struct connection *connection, struct cipher *cipher);
/* Takes NULL too. What the kernel has not taken yet is lost. */
void connection_close(struct connection *connection);
