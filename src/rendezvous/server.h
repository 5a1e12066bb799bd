/* A coordinator with its sockets and its timer. */
#pragma once

#include "base/loop.h"
#include "rendezvous/beacons.h"
#include "rendezvous/holder_file.h"
#include "rendezvous/mailbox.h"

struct server_setup {
    uv_loop_t *loop;
    int listener; /* which stays its owner's; -1 for a job that takes no connection */
    const struct token *token;
    struct holder_file *holder_file;      /* likewise; NULL with etcd, or with no listener */
    struct coordinator_setup coordinator; /* but for its effects and context */

    void *context;
    /* Gets the messages for the node that hosts it. NULL for a coordinator that runs alone. */
    mailbox_reader *host;
    /* Optional, as in struct coordinator_effects. The first is for etcd. */
    void (*record)(void *context, const struct last_generation *history);
    void (*report)(void *context, const struct message *message);
    /* The job is over, and all nodes have hung up. It may close the server. */
    loop_callback *finished;
};

struct server;

struct server *server_open(const struct server_setup *setup);
/* Takes NULL too. */
void server_close(struct server *server);

/* From the node that hosts it. NULL hangs up. */
void server_post(struct server *server, const struct message *message);

void server_recorded(struct server *server, int generation);
struct coordinator *server_coordinator(const struct server *server);
