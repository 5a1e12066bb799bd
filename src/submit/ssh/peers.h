/* Connections from the other hosts' agents to that of node 0, before the launchers start.
 *
 * Node 0 reserves the coordinator's port and listens there. Each other node tries all of node 0's
 * addresses, and takes the first in the list at which the handshake succeeds.
 *
 * The connections then close, unless the job is detached. In that case each agent sends its
 * launcher's exit status over them, which no submitter is there to receive. */
#pragma once

#include "base/error.h"
#include "base/json.h"
#include "base/net/listener.h"
#include "submit/node_dir.h"

struct peers {
    struct arena *arena;
    uv_loop_t *loop;
    millis link_timeout;
    void *context;
    /* Gets the address that works, or NULL and the error. */
    void (*on_probed)(void *context, const char *address, const struct error *error);
    /* LAUNCHER_LOST if the connection has ended with no exit status. */
    void (*on_peer_ended)(void *context, struct launcher_status launcher);

    /* The rest starts zeroed. */
    struct token token;
    bool keeps_links, has_coordinator;
    int optional_nodes; /* how many the job can do without */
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
/* Sends this node's exit status first. */
void peers_close(struct peers *peers, int status);
