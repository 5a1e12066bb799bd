/* Leader election through etcd. A job has two keys:
 *
 *   PREFIX/JOB/coordinator  the leader and its address, attached to a lease that it renews
 *   PREFIX/JOB/generation   the last generation, or for an hour after its end, the job's status
 *
 * Every write is a transaction that compares the leader key's revision. So there is one leader at a
 * time, and one that has been replaced can record nothing. Every function blocks. */
#pragma once

#include "rendezvous/coordinator/coordinator.h"
#include "rendezvous/etcd/client.h"

struct leader_lease {
    struct etcd etcd;
    const struct rdzv_config *rdzv;
    const char *leader_key;
    const char *record_key;
    int64_t identity;
    int64_t id;       /* of etcd's lease */
    int64_t revision; /* of the leader key while this node holds it, or 0 */
};

struct campaign_request {
    int port;              /* where this node would take connections */
    bool knows_generation; /* so that it must not begin a job again that has ended */
    millis searching_for;  /* how long it has been without a coordinator */
    int64_t dead_revision; /* of a leader that is known to be dead, or 0 */
};

struct campaign_result {
    enum {
        CAMPAIGN_UNDECIDED, /* try again */
        CAMPAIGN_WON,
        CAMPAIGN_LOST,
        CAMPAIGN_GIVE_UP,
    } kind;
    /* Of the leader. */
    char host[256];
    int port;
    int64_t revision;
    /* If it is won. */
    struct coordinator_setup predecessor;
    millis lease_end;
    /* If the node is to give up. */
    struct decision decision;
    struct error error;
};

void leader_lease_campaign(struct leader_lease *lease, struct campaign_request request,
                           struct campaign_result *result);

enum leadership {
    LEADERSHIP_HELD,
    LEADERSHIP_UNKNOWN, /* etcd did not answer */
    LEADERSHIP_LOST,
};

/* If it is held, that lasts for the node time-out from before this call. */
enum leadership leader_lease_renew(struct leader_lease *lease, struct error *error);
enum leadership leader_lease_record(struct leader_lease *lease,
                                    const struct last_generation *generation, struct error *error);
/* If `is_idle`, no worker can be running, and a successor may take over at once. A decision with an
 * outcome is left for the nodes that missed it. */
void leader_lease_resign(struct leader_lease *lease, struct decision decision, bool is_idle);

/* Reads the reply to a transaction that asked for both keys. Returns whether that decides the
 * campaign; if not, this node may claim the leader key. */
bool leader_lease_read(const struct leader_lease *lease, const json_t *reply,
                       struct campaign_request request, struct campaign_result *result);
