/* The coordinator's office as etcd keeps it: who holds it, under a lease, and the last generation.
 * Every function blocks. docs/protocol.md has the keys. */
#pragma once

#include "rendezvous/coordinator/coordinator.h"
#include "rendezvous/etcd/client.h"

struct office {
    struct etcd etcd;
    const struct rdzv_config *rdzv;
    const char *holder_key;
    const char *record_key;
    int64_t identity;
    int64_t lease;
    int64_t revision; /* of the holder's key while this node holds it, or 0 */
};

struct candidacy {
    int port;
    bool is_veteran;       /* so that a job which has ended is not begun again */
    millis alone_for;      /* how long it has been without a coordinator */
    int64_t dead_revision; /* of a holder that is known to be dead, or 0 */
};

struct ballot {
    enum {
        BALLOT_HINDERED,
        BALLOT_WON,
        BALLOT_LOST,
        BALLOT_HOPELESS,
    } result;
    char host[256]; /* the holder's */
    int port;
    int64_t revision;
    struct coordinator_setup predecessor; /* when won */
    millis authority_until;               /* likewise */
    struct decision decision;             /* when hopeless */
    struct error error;
};

void office_campaign(struct office *office, struct candidacy candidacy, struct ballot *ballot);

enum tenure {
    TENURE_HELD,
    TENURE_UNKNOWN, /* etcd did not answer */
    TENURE_LOST,
};

/* If it is held, that lasts for the node time-out from before this call. */
enum tenure office_renew(struct office *office, struct error *error);
enum tenure office_record(struct office *office, const struct last_generation *history,
                          struct error *error);
/* Makes way for a successor at once if no worker can be running. A ruling with an outcome is left
 * for nodes that missed it. */
void office_resign(struct office *office, struct decision decision, bool idle);

/* Reads what a transaction's two range requests found: the holder, and the record. False if the
 * office is to be had. */
bool office_read(const struct office *office, const json_t *reply, struct candidacy candidacy,
                 struct ballot *ballot);
