/* Accepts TCP connections, and hands over those that prove that they have the token. Until then a
 * connection is pending: its time and memory are bounded, and in a flood the oldest pending one is
 * dropped, so established connections are not affected. */
#pragma once

#include "base/net/connection.h"

struct listener_config {
    uv_loop_t *loop;
    int listener; /* which stays its owner's */
    const struct token *token;
    size_t max_frame_bytes;
    /* Takes over the connection, and must redirect or close it. It may close the listener. */
    void (*admit)(void *context, struct connection *connection, struct frame first);
    void *context;
};

struct listener;

struct listener *listener_open(struct listener_config config);
/* Takes NULL too. */
void listener_close(struct listener *listener);
