/* Takes connections on a listener, and passes on those that show the token. Strangers have little
 * time and little memory, and in a flood push out only each other. */
#pragma once

#include "base/net/connection.h"

struct listener_config {
    uv_loop_t *loop;
    int listener; /* which stays its owner's */
    const struct token *token;
    size_t largest_frame;
    /* Takes over the connection, and must redirect or close it. It may close the gate. */
    void (*admit)(void *context, struct connection *connection, struct frame first);
    void *context;
};

struct listener;

struct listener *listener_open(struct listener_config setup);
/* Takes NULL too. */
void listener_close(struct listener *gate);
