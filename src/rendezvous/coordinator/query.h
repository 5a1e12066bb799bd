/* Scatter and gather: relays a query to all nodes, and their replies to the requester. It reads
 * neither. */
#pragma once

#include "rendezvous/coordinator/peers.h"

enum {
    MAX_RELAYED_QUERIES = 32 /* a bit each in a peer's `owed_replies` */
};

struct relayed_query {
    struct peer *requester; /* NULL for an unused entry */
    int64_t requester_id;   /* the requester's for it */
    int64_t id;             /* ours, which the nodes see */
    millis deadline;
    int awaited;
    size_t relayed_bytes;
    struct arena arena;
    struct strlist missing; /* the nodes whose replies did not get through */
};

/* Set `peers`, and zero the rest. */
struct query_relay {
    const struct peer_table *peers;
    struct relayed_query queries[MAX_RELAYED_QUERIES];
    int64_t last_id;
};

/* Ends a query or a command. `refusal` is NULL if it was accepted. */
void query_send_done(const struct peer *requester, const struct message *request,
                     const char *refusal);

void query_relay_begin(struct query_relay *relay, struct peer *requester,
                       const struct message *message, millis now);
void query_relay_reply(struct query_relay *relay, struct peer *node, const struct message *reply);
/* Call it before a peer is freed. */
void query_relay_forget(struct query_relay *relay, struct peer *peer);

void query_relay_expire(struct query_relay *relay, millis now);
millis query_relay_due_at(const struct query_relay *relay);
void query_relay_free(struct query_relay *relay);
