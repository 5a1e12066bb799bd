/* The coordinator decides which nodes are in each generation of a job, and how each one ends.
 *
 * It is a state machine with no I/O: it takes messages and the time, and calls its effects.
 *
 *   GATHERING -> RECORDING -> CHECKING -> RELEASING -> RUNNING -> OVER
 *       ^____________|___________|____________|___________|
 *
 *   GATHERING  waits until enough nodes are ready, and assigns their ranks
 *   RECORDING  stores the new generation: in etcd, or else in a file on this machine
 *   CHECKING   the nodes have their plans, and try each other's ports
 *   RELEASING  they free their ports for the workers
 *   RUNNING    ends when each node has reported or is lost; then the job restarts or is over
 *
 * It keeps these safety properties, which tests/unit/test_membership.c checks under random faults:
 *
 * - Each generation has one membership, and no rank is given twice.
 * - Two generations never run at once. Nodes run workers only under a lease, and a generation is
 *   planned only when each node of the last is fenced: it has reported its workers gone, is known
 *   to be dead, or has been silent for longer than its lease.
 * - That holds from one coordinator to the next too. A generation is recorded before it is
 *   announced, and a new coordinator fences the generation that it inherits. One that was elected
 *   through etcd grants no lease that outlasts its own. */
#pragma once

#include "rendezvous/message.h"

struct coordinator;
struct peer;

/* A launcher, and the port on which it listens for as long as it lives. */
struct liveness_address {
    int64_t identity;
    const char *address;
    int port;
};

/* The launchers that may run workers under a coordinator's leases, other than its host. */
struct lease_holders {
    struct liveness_address *launchers;
    int count;
    millis node_timeout;
    const char *job_id; /* or NULL */
    int64_t run_id;
};

/* None may call back into the coordinator. */
struct coordinator_effects {
    void (*send)(void *link, const struct message *message);
    /* The peer has been freed by then. */
    void (*disconnect)(void *link);

    /* The rest are optional. */

    /* Try the port at least once, and call coordinator_node_is_dead() if it refuses. */
    void (*probe)(void *context, const struct liveness_address *launcher, millis until);
    /* Call coordinator_recorded() once no later coordinator can miss the generation. */
    void (*record)(void *context, const struct last_generation *generation,
                   const struct lease_holders *holders);
    /* Gets each notice and decision that concerns the whole job. */
    void (*report)(void *context, const struct message *message);
};

struct coordinator_setup {
    const struct coordinator_effects *effects;
    void *context;
    bool hosted;    /* in the launcher of the node that connects first */
    bool elected;   /* through etcd */
    bool has_token; /* which all its peers have shown */

    /* The options of a standalone coordinator. Each may be zero, for the first node to decide. */
    const char *job_id;
    struct node_count nodes;
    millis join_timeout;

    /* What is known of the previous coordinator. */
    bool has_record;
    struct last_generation record;
    bool host_is_dead;   /* if it was hosted */
    bool leases_expired; /* none that it granted can still be valid */
    bool awaits_holders; /* which coordinator_set_holders() brings, if they can be read */
};

struct coordinator *coordinator_new(const struct coordinator_setup *setup, millis now);
/* Frees the peers too, and disconnects none. */
void coordinator_free(struct coordinator *coordinator);

/* `local_address` is this machine's, on that connection. The peer's first message must follow. */
struct peer *coordinator_connect(struct coordinator *coordinator, void *link,
                                 const char *local_address, millis now);
void coordinator_receive(struct coordinator *coordinator, struct peer *peer,
                         const struct message *message, millis now);
/* Frees the peer. */
void coordinator_disconnect(struct coordinator *coordinator, struct peer *peer, millis now);

/* What the previous coordinator at this address recorded, or NULL if there is surely no record. */
void coordinator_set_holders(struct coordinator *coordinator, const struct lease_holders *holders,
                             millis now);
void coordinator_node_is_dead(struct coordinator *coordinator, int64_t identity, millis now);
void coordinator_recorded(struct coordinator *coordinator, int generation, millis now);
/* No lease that it grants from here on lasts beyond `until`. */
void coordinator_limit_leases(struct coordinator *coordinator, millis until);

/* Call it at the time that coordinator_wake_at() gives after each of the calls above. */
void coordinator_tick(struct coordinator *coordinator, millis now);
millis coordinator_wake_at(const struct coordinator *coordinator);

/* How the job ended. Its outcome is OUTCOME_OPEN until then. */
struct decision coordinator_decision(const struct coordinator *coordinator);
/* Whether no worker can be running on any node. */
bool coordinator_is_idle(const struct coordinator *coordinator);
