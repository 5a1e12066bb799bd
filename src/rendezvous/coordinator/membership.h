/* One generation as the coordinator sees it: which node has which rank, and what each reported. */
#pragma once

#include "rendezvous/coordinator/peers.h"

enum {
    /* A dying node takes its workers and their peers with it, and their failures may be reported
     * first. A failure this long before the node's last sign of life was none of those. */
    CLEARLY_EARLIER = 1000
};

/* Why a generation ends, other than by its workers. A higher kind explains more. */
struct membership_change {
    enum {
        CHANGE_NONE,
        CHANGE_REQUEST,
        CHANGE_GROWTH,
        CHANGE_DEPARTURE,
        CHANGE_LOSS,
    } kind;
    millis at;
    int status; /* if it counts as a failure */
    const char *text;
};

/* It outlives the node's connection. */
struct node_slot {
    struct peer *peer; /* or NULL */
    int64_t identity;
    const char *name; /* for messages */
    const char *address;
    int trainers;
    bool is_awaited; /* the node has not answered in this stage */
    bool is_trained; /* its trainers have finished */
    enum failure_kind failure;
    int failure_order;
    struct node_report report; /* without its failure, which is in the membership's array */

    bool is_lost;                  /* and not back yet */
    struct membership_change loss; /* has a kind if the loss counts against the job */
    millis due_back;               /* it does not count if the node is back by then; or 0 */
};

struct membership {
    struct arena arena;
    int generation; /* -1 before the first */
    int size;
    struct node_slot *slots;       /* by node rank */
    struct node_failure *failures; /* likewise, with times on the coordinator's clock */
    int host_rank;                 /* of the node that hosts the coordinator, or -1 */
    struct role_counts totals;
    int awaited;      /* slots */
    bool saves_first; /* nodes that it leaves as spares hold training state that its own lack */

    /* It was a previous coordinator's, and it is not yet known which of its nodes are left. */
    bool is_inherited;
    bool was_running; /* when that coordinator was lost, as far as its nodes know */

    /* The first port that one node could not reach on another, in words, and those two or NULL. */
    const char *blocked;
    struct node_slot *blocked_ends[2];

    millis started_at;
    int untrained;     /* nodes whose trainers have not all finished */
    bool is_finishing; /* some trainer has */
    struct recent_restarts recent_server_restarts;
    bool lost_servers; /* with their node, and so before they were seen to have saved */

    enum failure_kind failure; /* the most urgent on any node */
    millis failure_at;
    int failure_count;
    bool failed_before_stop;
    const struct failure *hang; /* if it was stopped for one */
    struct membership_change change;
    int stop_signal;                      /* the last that its nodes were told to send */
    const struct node_slot *signalled_by; /* whose SIGUSR1 or SIGUSR2 was relayed last */
};

/* Frees what it held, and leaves `size` empty slots. */
void membership_reset(struct membership *membership, int generation, int size);

/* Replaces it with the next generation, made of the admitted peers. Nodes of the last one keep
 * their order, and those beyond the largest size that they fill are spares. A role that `needed`
 * has is kept if any node has it. */
void membership_assign(struct membership *membership, const struct peer_table *peers,
                       const struct job_config *config, const struct role_counts *needed);
/* Sends `plan` to each node, with that node's placement filled in. */
void membership_send_plans(const struct membership *membership, struct message plan);

/* Returns whether the slot's answer was still awaited. */
bool membership_acknowledge(struct membership *membership, struct node_slot *slot);

/* `except` may be NULL. */
void membership_send(const struct membership *membership, const struct node_slot *except,
                     const struct message *message);

/* For a CHECKED message that may name a blocked port. */
void membership_add_port_check(struct membership *membership, struct node_slot *slot,
                               const struct message *checked);
/* Returns whether it is the most urgent failure so far. */
bool membership_add_failure(struct membership *membership, struct node_slot *slot,
                            enum failure_kind kind, millis now);
void membership_add_report(struct membership *membership, struct node_slot *slot,
                           const struct node_report *report, millis now);
/* Returns whether it explains more than the changes before it. */
bool membership_add_change(struct membership *membership, struct membership_change change);

bool membership_trainers_finished(const struct membership *membership);
/* The same, and no server was lost: so a restart would only do the work again. */
bool membership_is_complete(const struct membership *membership);
/* The rank of the node with the root cause, or -1 if no worker has failed. */
int membership_failed_node(const struct membership *membership);
/* Whether a change of the membership, and no worker, is why the generation has ended. */
bool membership_ended_for_change(const struct membership *membership);
/* Says which last save failed although all servers were alive to make it; or NULL. */
const char *membership_failed_save(const struct membership *membership);

/* For messages: with its rank, if it has one. */
static inline const char *peer_name(const struct peer *peer)
{
    return peer->slot ? peer->slot->name : peer->name;
}
