/* The coordinator's I/O: its listener and connections, its timer, its probes and its record. */
#pragma once

#include "rendezvous/etcd/election.h"
#include "rendezvous/fencing_record.h"

struct coordinator_server_setup {
    uv_loop_t *loop;
    int listener; /* which stays its owner's; -1 for a job that takes no connection */
    const struct token *token;
    /* Where it records generations, if anywhere. Both stay their owner's. */
    struct fencing_record *fencing_record;
    struct election *election;
    struct coordinator_setup coordinator; /* without its effects and context */

    void *context;
    /* Gets the messages for the node that hosts it, and NULL for a disconnection. It may close the
     * server. A standalone coordinator has none. */
    void (*on_host_message)(void *context, const struct message *message);
    /* Optional, and as in struct coordinator_effects. */
    void (*report)(void *context, const struct message *message);
    /* The job is over, and all nodes have disconnected. It may close the server. */
    loop_callback *on_finished;
};

struct coordinator_server;

struct coordinator_server *coordinator_server_open(const struct coordinator_server_setup *setup);
/* Takes NULL too. */
void coordinator_server_close(struct coordinator_server *server);

/* For the node that hosts it. NULL disconnects. */
void coordinator_server_send(struct coordinator_server *server, const struct message *message);

void coordinator_server_recorded(struct coordinator_server *server, int generation);
struct coordinator *coordinator_of(const struct coordinator_server *server);
