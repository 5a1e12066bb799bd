/* What nodes and their coordinator tell each other. docs/protocol.md has the format.
 *
 *   node         HELLO READY      CHECKED         RELEASED    ENDED              READY ...
 *   coordinator  LEASE       PLAN         RELEASE          GO       END or AGAIN
 *
 * Texts hold no control characters, so they are safe to show. */
#pragma once

#include "base/net/session.h"
#include "job/placement.h"
#include "rendezvous/resume_note.h"

enum {
    /* Leaves room to count on from it. */
    LAST_GENERATION = INT_MAX / 2,
    MAX_FRAME_TO_COORDINATOR = 1024 * 1024,
    MAX_FRAME_TO_NODE = 16 * 1024 * 1024,
    /* A scheduler signals every node within this time, and that is one signal. */
    SIGNAL_ECHO_TIME = 1000,
};

enum message_kind {
    /* From a node. */
    MESSAGE_HELLO = 1,
    MESSAGE_PING,
    MESSAGE_READY,    /* it runs nothing, and has reserved ports; a `text` says that it is unfit */
    MESSAGE_CHECKED,  /* it has tried the other nodes' ports */
    MESSAGE_RELEASED, /* its own are free for the workers */
    MESSAGE_ENDED,    /* its workers are gone */
    MESSAGE_LEAVING,
    /* From a node, and passed on to the others. Each has a `value`. */
    MESSAGE_FAILURE,  /* enum trouble */
    MESSAGE_PROGRESS, /* enum completion */
    MESSAGE_SIGNAL,   /* SIGUSR1, SIGUSR2, or SIGKILL for a second Ctrl-C */
    /* From the coordinator. */
    MESSAGE_LEASE, /* answers HELLO and PING */
    MESSAGE_REQUEST_READY,
    MESSAGE_NOTICE, /* with a `value` if the membership has changed */
    MESSAGE_SPARE,  /* the job runs without this node */
    MESSAGE_PLAN,
    MESSAGE_RELEASE,
    MESSAGE_START,
    MESSAGE_STOP,    /* `value` is the signal; the ruling has an outcome if the job is to end */
    MESSAGE_RESTART, /* the generation is over, and another will follow */
    MESSAGE_END,
    MESSAGE_QUARANTINE, /* the node is to run no more workers, for the reason in `text` */

    /* From a node. */
    MESSAGE_UNHEALTHY, /* it should not, for that reason */
    MESSAGE_HUNG,      /* `document` has the findings */
    MESSAGE_MODULES,   /* `document` lists what a worker has imported, and is passed on to spares */
    MESSAGE_TABLES,    /* `value` is an enum table_news, which is passed on to the other nodes */

    /* From a node, or from a visitor that has begun with VISIT. `stamp` is echoed in each reply. */
    MESSAGE_CLIENT_HELLO,
    MESSAGE_QUERY,       /* `value` is an enum topic; passed on to all nodes */
    MESSAGE_CONTROL,     /* `value` is an enum order */
    MESSAGE_QUERY_REPLY, /* from each node, and passed on to whoever asked */
    MESSAGE_DONE, /* the last reply: a refusal in `text`, or in `document` who did not answer */

    MESSAGE_KINDS,
};

enum stop_cause {
    STOP_ORDINARY,
    STOP_AFTER_CRASH, /* or a hang, so that collectives will never complete */
    STOP_ON_REQUEST,
    STOP_CAUSES,
};

enum table_event {
    TABLE_EVENT_RESUME_NOTE, /* which only the coordinator keeps */
    TABLE_EVENT_TRAINER_FINISHED,
    TABLE_EVENT_SAVING, /* a save is making progress */
    TABLE_EVENT_SAVED,
    TABLE_EVENT_SAVES_FAIL, /* the periodic ones */
    TABLE_EVENT_SAVES_WORK,
};

/* The rules of a job. Its nodes must agree on the first five, and the first to come sets the rest.
 */
struct job_config {
    const char *job_id;
    const char *dialect;
    const char *scope;
    int min_nodes;
    int max_nodes;
    const char *node_names; /* by rank and separated by commas, as far as they are known */
    bool sort_by_address;
    bool replaceable;
    millis node_timeout; /* 0 where there is no network to fail */
    millis last_call;
    struct restart_config restarts;
    int max_node_failures;
};

/* The last generation that a node has heard of. A new coordinator carries on from it. */
struct last_generation {
    int generation; /* -1 for none */
    int restarts;
    int nodes;
    int node_rank;       /* -1 if this node was not in it */
    int host_rank;       /* of the node that also coordinated it, or -1 */
    bool running;        /* it was started, and its end was not heard of */
    millis node_timeout; /* the longest that its leases last */
    bool etcd_failed;    /* since its start, which can keep live nodes from their coordinator */
};

#define NO_LAST_GENERATION \
    ((struct last_generation){.generation = -1, .node_rank = -1, .host_rank = -1})

struct hello {
    struct job_config terms;
    struct last_generation history;
    int64_t identity; /* of the launcher, over all its connections */
    bool returning;   /* it has said hello before */
    const char *host;
    const char *address;
    bool address_is_given;
    int beacon_port; /* on which it listens for as long as it lives, or 0 */
    struct role_counts counts;
    int rank; /* that it asks for, or -1 */
    bool needs_node_list;
    millis patience; /* with a job that does not form, or 0 for no end of it */
};

struct reserved_ports {
    int store_port;
    int barrier_port;
    const char *ports;
    struct resume_note resume;
};

struct lease {
    millis length;       /* from the `stamp` that it answers */
    millis node_timeout; /* 0 if the lease has no end */
    bool hosted;         /* the coordinator is part of some node's launcher */
                         /* As in the job's terms. */
    bool replaceable;
    int max_restarts;
};

/* Only a coordinator that has not reached etcd for a while grants such a lease. */
static inline bool lease_is_short(const struct lease *lease)
{
    return lease->length < lease->node_timeout * 7 / 10;
}

struct node_report {
    int claim; /* enum claim: the best among this node's workers */
    int status;
    const char *findings;  /* JSON, or empty */
    const char *lost_save; /* says which server's last save is missing, or is empty */
    bool needs_lost_save;  /* a restart would have gone on from it */
    bool servers_lived;    /* each has begun its last save, or owed none */
    millis heard_at;       /* by the coordinator; it is not sent */
};

/* How a generation, a job or one node's part in it ends. */
struct decision {
    enum outcome outcome;
    int status;
    int restarts;
    const char *findings; /* the fields of an "attempt_failed" event, or empty */
};

/* Whether a user would take it to mean that the servers have made their last save. */
static inline bool decision_implies_save(const struct decision *decision)
{
    return (decision->outcome == OUTCOME_SUCCEEDED || decision->outcome == OUTCOME_SIGNALLED) &&
           !(decision->findings && *decision->findings);
}

struct message {
    enum message_kind kind;
    int generation; /* from a node: the last that it was told of */
    int value;
    millis stamp;     /* a node's own clock, in HELLO and PING, and sent back in LEASE */
    const char *text; /* for the user; in CHECKED, why `blocked` is */
    enum stop_cause stop_cause;
    union {
        const char *document;
        struct hello hello;
        struct reserved_ports offer;
        struct lease lease;
        struct last_generation history;
        const char *blocked;    /* an endpoint, or empty */
        bool needs_coordinator; /* in PROGRESS: servers that have yet to save may be lost with it */
        struct node_report node_report;
        struct decision decision;
        struct {
            struct placement placement;
            int host_rank;
            const char *neighbour;     /* an endpoint on the next node, to be checked */
            struct resume_note resume; /* in TABLES too */
            int trainer;               /* in TABLES: the one that has finished */
        };
    };
};

/* Texts may be NULL, and are cut to their limits. */
void message_encode(const struct message *message, struct buffer *bytes);

/* The texts point into the frame, and are never NULL. Checks every number and length. */
bool message_decode(struct frame frame, struct message *message);

struct connection;

void message_send(struct connection *connection, const struct message *message);
