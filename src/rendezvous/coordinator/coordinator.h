/* The coordinator decides who is in each generation of a job, and how each one ends.
 *
 * It does no I/O: it takes messages and the time, and calls its effects, which must not call back.
 *
 *   GATHERING -> RECORDING -> CHECKING -> RELEASING -> RUNNING -> OVER
 *       ^____________|___________|____________|___________|
 *
 * A generation is planned only when no worker of an earlier one can be alive: each node of that one
 * has said so, or is known to be dead, or has been silent for longer than its lease.
 * Each is put on record before it is announced, so that this holds from one coordinator to the
 * next: in etcd, or else as a list of lease holders on the coordinator's machine. */
#pragma once

#include "rendezvous/message.h"

struct coordinator;
struct peer;

/* A launcher, and where it listens for as long as it lives. */
struct beacon {
    int64_t identity;
    const char *address;
    int port;
};

/* The launchers that may run workers under a coordinator's leases, other than its own. */
struct lease_holders {
    struct beacon *beacons;
    int count;
    millis node_timeout;
};

struct coordinator_effects {
    void (*send)(void *link, const struct message *message);
    /* The peer is gone when this is called. */
    void (*hang_up)(void *link);
    /* The rest are optional. */
    /* Answer with coordinator_node_is_dead() if it refuses a connection. Try at least once. */
    void (*look_for)(void *context, const struct beacon *beacon, millis until);
    /* Answer with coordinator_recorded() once no later coordinator can miss it. */
    void (*record)(void *context, const struct last_generation *history,
                   const struct lease_holders *holders);
    /* Gets each notice and ruling that is for all nodes. */
    void (*report)(void *context, const struct message *message);
};

struct coordinator_setup {
    const struct coordinator_effects *effects;
    void *context;
    bool hosted;    /* in the launcher of the node that connects first */
    bool elected;   /* through etcd */
    bool has_token; /* which all its peers have shown */

    /* Of one that runs alone. Each may be left zero, for the first node to decide. */
    const char *job_id;
    int min_nodes;
    int max_nodes;
    millis join_timeout;

    /* What is known of the coordinator before this one. */
    bool has_record;
    struct last_generation record;
    bool host_is_dead;   /* if it was part of a node's launcher */
    bool leases_are_out; /* none that it gave can still be valid */
    bool awaits_holders; /* which coordinator_take_holders() brings, if they can be read */
};

struct coordinator *coordinator_new(const struct coordinator_setup *setup, millis now);
/* Frees the peers too, and hangs up on none. */
void coordinator_free(struct coordinator *coordinator);

/* `reached_at` is this machine's address as the peer sees it. Its first message must follow. */
struct peer *coordinator_connect(struct coordinator *coordinator, void *link,
                                 const char *reached_at, millis now);
void coordinator_receive(struct coordinator *coordinator, struct peer *peer,
                         const struct message *message, millis now);
/* Frees the peer. */
void coordinator_disconnect(struct coordinator *coordinator, struct peer *peer, millis now);

/* What the last coordinator at this address has left, or NULL if it is certain that there is no
 * such record. */
void coordinator_take_holders(struct coordinator *coordinator, const struct lease_holders *holders,
                              millis now);
void coordinator_node_is_dead(struct coordinator *coordinator, int64_t identity, millis now);
void coordinator_recorded(struct coordinator *coordinator, int generation, millis now);
/* No lease that it gives from now on lasts beyond `until`. */
void coordinator_limit_authority(struct coordinator *coordinator, millis until);

/* Call it at the time that coordinator_wake_at() gives after each of the calls above. */
void coordinator_tick(struct coordinator *coordinator, millis now);
millis coordinator_wake_at(const struct coordinator *coordinator);

/* How the job ended. Its outcome is OUTCOME_OPEN until then. */
struct decision coordinator_decision(const struct coordinator *coordinator);
/* Whether no worker can be running on any node. */
bool coordinator_is_idle(const struct coordinator *coordinator);
