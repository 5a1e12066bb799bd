/* How the launchers of a job find each other: the part of the spec that all dialects fill alike. */
#pragma once

#include "base/address.h"
#include "base/clock.h"
#include "base/options.h"

#define MAX_NODES 16384
/* torchrun's for its c10d back end. */
#define DEFAULT_RDZV_PORT 29400

struct job_spec;

struct etcd_config {
    struct strlist endpoints; /* "host:port" */
    const char *prefix;       /* of the keys of all jobs */
    bool tls;
    const char *ca_file, *cert_file, *key_file; /* each may be NULL */
    const char *user, *password;                /* likewise */
};

struct rdzv_config {
    enum {
        RDZV_NONE, /* a job on one node, or on nodes that make no contact */
        RDZV_ADDRESS,
        RDZV_ETCD,
    } mode;
    struct endpoint coordinator; /* port 0 has this launcher choose one, and tell the user */
    enum {
        RDZV_HOST_IF_LOCAL,
        RDZV_HOST_IF_UNREACHABLE, /* too, since the address may lead here through NAT */
        RDZV_HOST_ALWAYS,
        RDZV_HOST_NEVER,
    } host_policy;
    const char *endpoint_option; /* that names the coordinator, for messages */
    struct etcd_config etcd;

    int min_nodes;
    int max_nodes;
    int rank; /* -1 leaves it to the coordinator */
    bool sort_by_address;
    bool replaceable;        /* even with a fixed size, losing a node is no failure */
    bool is_respawned;       /* this node, so that a stop signal for it is none for the job */
    bool has_assigned_ranks; /* the spec knows this node alone, and the coordinator places the rest
                              */
    bool from_slurm;
    const char *scope; /* what the nodes must have in common beside the job's id, or NULL */

    const char *address; /* for the others to use, or NULL for the one that routes to them */
    const char *token;   /* NULL if it is waived, or if the launcher meets nobody and has none */
    bool no_token;

    millis node_timeout;
    millis join_timeout;
    millis last_call; /* how long a job below its largest size waits for one more node */
    millis port_check_timeout;
};

extern const struct option_group rdzv_options;

/* Reads --port-range. Call it first, since some of the ports in the spec depend on it. */
bool rdzv_read_port_range(struct job_spec *spec, const struct options *options,
                          struct error *error);

/* Reads "N", "MIN:MAX" or "auto". */
bool rdzv_read_node_count(struct job_spec *spec, const struct option_value *nodes,
                          struct error *error);

/* Does not repeat the text, to keep it out of logs. */
bool rdzv_reject_credentials(const struct option_value *place, struct error *error);

/* Reads "HOST:PORT", or "etcd://HOST:PORT,...". A `default_port` of -1 makes the port a must. */
bool rdzv_read_endpoint(struct job_spec *spec, const struct option_value *place, int default_port,
                        struct error *error);
/* The same for a list that can only be etcd's. */
bool rdzv_read_etcd(struct job_spec *spec, const struct option_value *list, struct error *error);

/* Takes the address that the user gave, if any, and leaves the job's ranks to the coordinator. */
bool rdzv_use_assigned_ranks(struct job_spec *spec, const struct option_value *address,
                             struct error *error);

/* Reads the other options. A time-out that the dialect has set stands unless its option is given.
 */
bool rdzv_read_options(struct job_spec *spec, const struct options *options, struct error *error);

/* Where the nodes meet, for messages. */
const char *rdzv_endpoint_text(struct arena *arena, const struct rdzv_config *rdzv);

/* This machine's likeliest address, while there is no other node to ask. */
const char *rdzv_guess_address(struct arena *arena, const struct rdzv_config *rdzv);
