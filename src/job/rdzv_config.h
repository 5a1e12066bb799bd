/* The rendezvous settings: how the launchers of a job find each other, and how long they wait. */
#pragma once

#include "base/address.h"
#include "base/clock.h"
#include "base/error.h"
#include "base/strlist.h"
#include "job/node_count.h"

/* torchrun's default for its c10d backend. */
#define DEFAULT_RDZV_PORT 29400

struct etcd_config {
    struct strlist endpoints; /* "host:port" */
    const char *prefix;       /* of the keys of all jobs */
    bool tls;
    const char *ca_file, *cert_file, *key_file; /* each may be NULL */
    const char *user, *password;                /* likewise */
};

struct rdzv_config {
    enum {
        RDZV_NONE, /* a job on one node, or on listed nodes that never contact each other */
        RDZV_ADDRESS,
        RDZV_ETCD,
    } mode;
    struct endpoint coordinator; /* port 0 has this launcher choose one, and log it */

    /* When this launcher runs the coordinator. */
    enum {
        RDZV_HOST_IF_LOCAL,       /* if `coordinator` is an address of this machine */
        RDZV_HOST_IF_UNREACHABLE, /* also if nothing listens there: it may lead here through NAT */
        RDZV_HOST_ALWAYS,
        RDZV_HOST_NEVER,
    } host_policy;
    const char *endpoint_option; /* that names the coordinator, for messages */
    struct etcd_config etcd;

    int min_nodes;
    int max_nodes;
    const char *node_sizes; /* the only sizes that are allowed, such as "2,4,8"; or NULL */
    int rank;               /* -1 leaves it to the coordinator */
    bool sort_by_address;
    bool sort_by_name; /* the nodes that are new to the job */
    bool replaceable;  /* even with a fixed size, losing a node is no failure */
    bool is_respawned; /* a scheduler restarts this node, so its SIGTERM does not stop the job */
    bool has_assigned_ranks; /* by the coordinator; the spec knows only this node */
    bool from_slurm;
    const char *scope; /* what the nodes must have in common beside the job's id, or NULL */

    const char *address; /* for the others to use, or NULL for the one that routes to them */
    const char *token;   /* NULL with `no_token`, or if none was given and none is needed */
    bool no_token;       /* --no-token */

    millis node_timeout;
    millis join_timeout;
    millis rejoin_timeout; /* lowers it once the job has started; or 0 */
    millis last_call;      /* how long a job below its largest size waits for one more node */
    millis port_check_timeout;
};

/* The rendezvous endpoint, for messages. */
const char *rdzv_endpoint_text(struct arena *arena, const struct rdzv_config *rdzv);

/* This machine's most likely address, for use before it has connected to another node. */
const char *rdzv_guess_address(struct arena *arena, const struct rdzv_config *rdzv);
