/* Connections from the other hosts' agents to that of node 0, before the launchers start.
 *
 * Node 0 reserves the coordinator's port and listens there. Each other node tries all of node 0's
 * addresses, and takes the first in the list at which the handshake succeeds.
 *
 * The connections then close, except in a detached job of listed nodes. Such a job has no
 * coordinator, so its nodes share their fate through them: a connection that ends without a
 * success having been announced means that a node has failed or is gone. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "base/net/listener.h"

struct peers {
    struct arena *arena;
    uv_loop_t *loop;
    millis link_timeout;
    void *context;
    /* Gets the address that works, or NULL and the error. */
    void (*on_probed)(void *context, const char *address, const struct error *error);
    void (*on_peer_failed)(void *context);

    /* The rest starts zeroed. */
    struct token token;
    bool shares_fate;
    struct ssh_peer_link *links;

    struct listener *listener; /* on node 0 */
    int listener_fd;

    const char *first_name; /* on the others: of node 0, for messages */
    int port;
    struct peer_probe *probes;
    int probe_count, next_probe;
    struct timer *timer;
};

/* These two take PACKET_LISTEN and PACKET_PROBE. */
bool peers_listen(struct peers *peers, const json_t *request, json_t *response,
                  struct error *error);
void peers_probe(struct peers *peers, const json_t *request);

/* Leaves the port, still reserved, to the coordinator. */
void peers_stop_listening(struct peers *peers);
void peers_close(struct peers *peers, bool has_succeeded);
