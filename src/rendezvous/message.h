/* The rendezvous protocol: the messages between nodes and their coordinator, and their encoding.
 *
 * One generation goes like this:
 *
 *   node         HELLO READY     CHECKED        RELEASED      ENDED                READY ...
 *   coordinator  LEASE       PLAN       RELEASE         START      END or RESTART
 *
 * Numbers are 64 bits, big-endian. Texts end with a zero byte and hold no control characters, so
 * they are safe to show. A failure is a text of JSON. */
#pragma once

#include "base/net/session.h"
#include "job/failure.h"
#include "job/placement.h"

enum {
    MAX_GENERATION = INT_MAX / 2, /* which leaves room to count on */
    MAX_FRAME_TO_COORDINATOR = 1024 * 1024,
    MAX_FRAME_TO_NODE = 16 * 1024 * 1024,
    MAX_RESUME_STATE_BYTES = 512 * 1024,
    /* A scheduler signals every node within this time, and that counts as one signal. */
    SIGNAL_ECHO_TIME = 1000,
};

enum message_kind {
    /* From a node. */
    MESSAGE_HELLO = 1,
    MESSAGE_PING,
    MESSAGE_READY,    /* it runs nothing, and has reserved ports; a `text` says why it is unhealthy,
                       * and `value` is 1 if it holds training state */
    MESSAGE_CHECKED,  /* it has tried the other nodes' ports */
    MESSAGE_RELEASED, /* its own ports are free for the workers */
    MESSAGE_ENDED,    /* its workers are gone */
    MESSAGE_LEAVING,  /* `value` is 1 if a scheduler will start it again */
    MESSAGE_UNHEALTHY, /* it should run no more workers, for the reason in `text` */
    MESSAGE_HUNG,      /* its watchdog has found the job hung */

    /* From a node, and relayed to others. */
    MESSAGE_FAILURE,     /* `value` is an enum failure_kind */
    MESSAGE_PROGRESS,    /* `value` is an enum completion */
    MESSAGE_SIGNAL,      /* `value` is SIGUSR1, SIGUSR2, or SIGKILL for a second Ctrl-C */
    MESSAGE_TABLE_EVENT, /* `value` is an enum table_event */
    MESSAGE_STATE,       /* a `payload` for the first node with trainers, or with `value` for all */
    MESSAGE_MODULES,     /* `payload` lists what a worker has imported; it is for spares */
    MESSAGE_EVENT,       /* a `payload` for --on-event, which goes to the one node that runs that */

    /* From the coordinator. */
    MESSAGE_LEASE,        /* answers HELLO and PING */
    MESSAGE_PING_REQUEST, /* to find out whether the node is still there */
    MESSAGE_NOTICE,       /* a `text` to show; `value` is 1 if the membership has changed */
    MESSAGE_SPARE,        /* the job runs without this node; `value` is as in PLAN */
    MESSAGE_PLAN,         /* `value` is 1 if the training state must be saved first */
    MESSAGE_RELEASE,
    MESSAGE_START,
    MESSAGE_STOP,    /* `value` is the signal; the decision has an outcome if the job is to end */
    MESSAGE_RESTART, /* the generation is over, and another will follow */
    MESSAGE_END,
    MESSAGE_QUARANTINE, /* the node is to run no more workers, for the reason in `text` */
    MESSAGE_DECISION, /* the `text` and `decision` of an event, for the node that runs --on-event */

    /* From a node, or from a control client such as `longboat status`. */
    MESSAGE_CLIENT_HELLO, /* a client's first message */
    MESSAGE_QUERY,        /* `value` is an enum query_kind; it is relayed to all nodes */
    MESSAGE_CONTROL,      /* `value` is an enum control_action */
    MESSAGE_QUERY_REPLY,  /* from each node, and relayed to the requester */
    MESSAGE_DONE, /* ends a request: with a refusal in `text`, or in `payload` who did not reply */

    MESSAGE_KIND_COUNT,
};

/* After a crash or a hang, the collectives that workers are in will never complete. */
enum stop_cause {
    STOP_ORDINARY,
    STOP_AFTER_CRASH,
    STOP_AFTER_HANG,
    STOP_ON_REQUEST,
    STOP_CAUSE_COUNT,
};

/* What concerns the job's parameter servers. */
enum table_event {
    TABLE_EVENT_RESUME_INFO, /* which the coordinator keeps, and does not relay */
    TABLE_EVENT_TRAINER_FINISHED,
    TABLE_EVENT_SAVING, /* a save is making progress */
    TABLE_EVENT_SAVED,
    TABLE_EVENT_SAVES_FAIL, /* the periodic ones */
    TABLE_EVENT_SAVES_WORK,
    TABLE_EVENT_SERVERS_LISTEN, /* `count` more of them do, or have exited */
    TABLE_EVENT_START_TRAINERS, /* though not all servers listen yet */
};

/* The nodes of a job must agree on the first six members. The first node to join sets the rest. */
struct job_config {
    const char *job_id;
    const char *dialect;
    const char *scope;
    int min_nodes;
    int max_nodes;
    const char *node_sizes; /* as in a struct node_count */
    const char *node_names; /* by rank and separated by commas, as far as they are known */
    bool sort_by_address;
    bool sort_by_name;
    bool replaceable;    /* losing a node costs no restart, even if the size is fixed */
    millis node_timeout; /* 0 where there is no network to fail */
    millis last_call;
    struct restart_config restarts;
    int max_node_failures;
};

/* The last generation that a node knows of. A new coordinator carries on from it. */
struct last_generation {
    int generation; /* -1 for none */
    int restarts;
    int nodes;
    int node_rank;       /* -1 if this node was not in it */
    int host_rank;       /* of the node that hosted its coordinator, or -1 */
    bool running;        /* it was started, and this node has not learned of its end */
    millis node_timeout; /* the longest that its leases last */
    bool etcd_failed;    /* since its start, which can keep live nodes from their coordinator */
};

#define NO_LAST_GENERATION \
    ((struct last_generation){.generation = -1, .node_rank = -1, .host_rank = -1})

struct hello {
    struct job_config config;
    struct last_generation last;
    struct recent_restarts recent; /* exported */
    int64_t identity; /* of the launcher: random, and the same on all its connections */
    bool is_reconnect;
    const char *host;
    const char *address;
    bool address_is_given; /* by the user */
    const char *devices;   /* tells the launchers of one host apart, when they are sorted by name */
    int liveness_port;     /* on which the launcher listens for as long as it lives, or 0 */
    struct role_counts counts;
    int rank; /* that it asks for, or -1 */
    bool needs_node_list;
    bool runs_events;                    /* it has --on-event */
    millis join_timeout, rejoin_timeout; /* each 0 for none */
};

/* What the parameter servers need to resume from the right checkpoint. The launchers and the
 * coordinator each keep the newest that they have seen, so that it outlives any of them. */
struct resume_info {
    int64_t job;    /* the same on all nodes and in all generations; 0 until the first plan */
    int64_t run;    /* the same too when a scheduler starts the whole job again, or 0 */
    int64_t run_id; /* LONGBOAT_RUN_ID; before the first plan, this node's proposal or 0 */
    int64_t serial;
    const char *state; /* opaque here; empty or NULL for none */
};

/* Copies `other` unless it is older. Free the copy with resume_info_clear(). */
void resume_info_update(struct resume_info *kept, const struct resume_info *other);
void resume_info_clear(struct resume_info *kept);

struct reserved_ports {
    int store_port;
    int barrier_port;
    const char *worker_ports; /* separated by commas, or empty */
};

struct lease {
    millis length;       /* counted from the `sent_at` of the ping */
    millis node_timeout; /* 0 if the lease has no end */
    bool hosted;         /* the coordinator runs in some node's launcher */
    /* As in the job's config. */
    bool replaceable;
    int max_restarts;
    millis restart_window;
};

/* Only a coordinator that has not reached etcd for a while grants such a lease. */
static inline bool lease_is_short(const struct lease *lease)
{
    return lease->length < lease->node_timeout * 7 / 10;
}

/* How an attempt ended on one node. */
struct node_report {
    const struct node_failure *failure; /* or NULL, as good as a zeroed one */
    int server_restarts;                /* of servers alone; each has used up one of the job's */
    struct recent_restarts recent_server_restarts; /* exported */
    struct early_failures early;
    bool holds_state;      /* a step of the training state, in memory */
    const char *lost_save; /* says which server's last save is missing, or is blank */
    bool needs_lost_save;  /* a restart would have resumed from it */
    bool last_saves_begun; /* each has begun its last save, or owed none */
};

/* How a generation, a job or one node's part in it ends. */
struct decision {
    enum outcome outcome;
    int status;
    int restarts;
    const struct failure *failure; /* or NULL */
};

/* Whether a user would take it to mean that the servers have made their last save. */
static inline bool decision_implies_save(const struct decision *decision)
{
    return (decision->outcome == OUTCOME_SUCCEEDED || decision->outcome == OUTCOME_SIGNALLED) &&
           !decision->failure;
}

struct message {
    enum message_kind kind;
    int generation; /* from a node: the last that it knows of */
    int value;
    const char *text;              /* for the user; in CHECKED, why the port is blocked */
    millis sent_at;                /* on the node's clock, in HELLO and PING; LEASE echoes it */
    int64_t request_id;            /* in QUERY and CONTROL; QUERY_REPLY and DONE echo it */
    enum stop_cause stop_cause;    /* in STOP */
    struct resume_info resume;     /* in READY, PLAN, SPARE and TABLE_EVENT */
    struct recent_restarts recent; /* exported, in PLAN, SPARE and RESTART */
    union {
        const char *payload;
        struct hello hello;
        struct reserved_ports ports; /* in READY */
        struct lease lease;
        struct last_generation last;    /* in SPARE */
        const char *blocked;            /* in CHECKED: an endpoint, or empty */
        bool needs_coordinator;         /* in PROGRESS: unsaved servers may be lost with it */
        int trainer;                    /* in TABLE_EVENT: the one that has finished */
        int count;                      /* likewise: a number of servers */
        struct node_report node_report; /* in ENDED */
        const struct failure *hang;     /* in HUNG */
        struct decision decision;       /* in LEAVING, STOP, RESTART and END */
        struct {                        /* in PLAN */
            struct placement placement;
            int host_rank;
            const char *next_node; /* an endpoint on the node of the next rank, to be checked */
            struct early_error last_error;
            bool has_run; /* the job's workers have, in an earlier generation */
        };
    };
};

/* Texts may be NULL, and are cut to their limits. */
void message_encode(const struct message *message, struct buffer *bytes);

/* Checks every number and length. Texts point into the frame and are never NULL, and failures are
 * in `arena`. */
bool message_decode(struct frame frame, struct arena *arena, struct message *message);

struct connection;

void message_send(struct connection *connection, const struct message *message);
