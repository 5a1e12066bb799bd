/* The table of the coordinator's connections. It counts the admitted nodes as they come and go, so
 * that no message of a large job needs a pass over all of them. */
#pragma once

#include "rendezvous/message.h"

enum peer_state {
    PEER_NEW,
    PEER_RANK_CONFLICT, /* it asks for the rank of a node that may have died unnoticed */
    PEER_ADMITTED,
    PEER_QUARANTINED, /* it is not counted, but stays connected: it may host the coordinator */
    PEER_CLIENT,      /* it is no node, and only sends queries and commands */
    PEER_DISMISSED,   /* it has been sent END, and should disconnect */
};

struct peer {
    void (*send)(void *link, const struct message *message);
    void *link;
    int index;   /* in the table */
    int arrival; /* counts the connections from 0 */
    enum peer_state state;
    millis last_seen_at;
    millis joined_at;
    char *local_address; /* the coordinator's, on this connection */
    bool is_host;        /* of the coordinator */

    struct hello hello; /* without its config */
    char *name;         /* for messages */
    bool is_ready;
    bool holds_state; /* a step of the training state, in memory */
    struct reserved_ports ports;
    int64_t run, run_id; /* as in its resume info */

    struct node_slot *slot;  /* in the generation that is starting or running, or NULL */
    bool is_previous_member; /* it was in the last generation that was started */
    bool has_run_workers;    /* on this connection, and so not only by its own account */
    struct peer *conflict;   /* the other of two that ask for one rank */
    struct decision leave;   /* has an outcome once it is leaving */
    int failures;            /* that it has caused */
    char *quarantine_reason; /* set too if it is to be quarantined when its generation ends */

    uint32_t owed_replies; /* a bit for each query */
    bool has_modules;      /* it has been sent the latest list */
};

/* Start it zeroed. */
struct peer_table {
    struct peer **items;
    int count, capacity;
    int arrivals;
    /* Of the admitted nodes. */
    int admitted;
    int ready;
    struct role_counts nodes_with; /* how many have workers of each role */
    struct peer **by_rank;         /* those that asked for a rank; its owner allocates it */
};

/* Copies `peer`, and takes over its `local_address`. */
struct peer *peer_table_add(struct peer_table *table, struct peer peer);
/* Frees the peer. The last one takes its index, so a loop that removes must go backwards. */
void peer_table_remove(struct peer_table *table, struct peer *peer);
void peer_table_free(struct peer_table *table);

void peer_set_state(struct peer_table *table, struct peer *peer, enum peer_state state);
void peer_set_ready(struct peer_table *table, struct peer *peer, bool is_ready);

/* Both copy the texts. */
void peer_set_hello(struct peer *peer, const struct hello *hello);
void peer_set_ports(struct peer *peer, const struct reserved_ports *ports);

void peer_send(const struct peer *peer, const struct message *message);
void peer_send_notice(const struct peer *peer, const char *text);
void peer_table_send_to_admitted(const struct peer_table *table, const struct message *message);

static inline bool peer_is_node(const struct peer *peer)
{
    return peer->state == PEER_ADMITTED || peer->state == PEER_QUARANTINED;
}
