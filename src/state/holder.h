/* A launcher's side of the snapshot protocol, for one checkpoint directory. It gives its workers
 * memory, has their own parts copied to the next node, and merges their messages for the leader.
 * It is a state machine with no I/O.
 *
 * Its safety property is that a step which the leader has found whole stays whole until a newer one
 * is, even if any one node is lost. So a node offers a step only once its replicas are written, and
 * frees the older one only when the leader says that all nodes have offered. */
#pragma once

#include "state/message.h"
#include "state/slots.h"

struct holder_effects {
    void (*send_to_worker)(void *context, int local_rank, const struct state_message *message,
                           const int *fds, int count);
    void (*send_to_leader)(void *context, const struct state_message *message);
    /* Copy the slot to that node, and then call holder_replicated(). */
    void (*replicate)(void *context, const struct slot *slot, int node);
    /* As in struct slots. */
    bool (*grow)(void *context, struct slot *slot, uint64_t bytes);
    void (*release)(void *context, struct slot *slot);
};

/* This node in a generation, among those that have trainers. */
struct holder_placement {
    int node, nodes;
    int first_rank, ranks, world_size;
    const char *address; /* at which it serves its memory; it must outlive the attempt */
};

struct holder_rank {
    bool has_opened;   /* and waits for the other ranks to do so */
    bool is_active;    /* it is in the current run, and has not left */
    bool is_lost;      /* its connection has ended */
    bool has_answered; /* the plan, or the round */
    struct slot *writing[PART_KIND_COUNT];
    int unfinished_replicas;
    bool awaits_replicas; /* of an extra snapshot */
};

enum {
    /* A restored step is rejected once the script has failed this often with no commit after it. */
    MAX_FAILURES_AT_ONCE = 2,
    MAX_REJECTED = 8,
};

struct holder {
    const struct holder_effects *effects;
    void *context;
    struct slots slots;

    /* These outlive the attempts. */
    struct snapshot_id whole;  /* the newest that is known to be whole on all ranks */
    struct snapshot_id saved;  /* in the directory */
    struct snapshot_id staged; /* an extra one, of which some rank has written its parts there */
    struct snapshot_id restored;
    int failures; /* at once, after `restored` */
    struct snapshot_id rejected[MAX_REJECTED];
    int rejected_count;
    int64_t last_run;
    millis save_at; /* 0 before the first run */
    millis save_interval;

    struct holder_placement placement;
    struct holder_rank *ranks; /* NULL between attempts */
    bool is_stopping, has_fault;
    enum holder_phase {
        HOLDER_IDLE,
        HOLDER_OPENING,
        HOLDER_RESTORING,
        HOLDER_RUNNING,
        HOLDER_OVER, /* there are no more rounds */
    } phase;

    /* Of the current run. */
    struct arena arena;
    struct state_message plan;
    struct state_message answer; /* merged so far */
    bool has_answered;
    bool reads_from_peers;
    int64_t failed_step; /* of the last round that was not whole */
};

void holder_init(struct holder *holder, const struct holder_effects *effects, void *context);
void holder_free(struct holder *holder);

void holder_begin_attempt(struct holder *holder, struct holder_placement placement);
/* The workers are being stopped. After a fault, none is left waiting for a round. */
void holder_note_stop(struct holder *holder, bool has_fault);
/* `failed_at_once`: the script itself has failed, with no commit since its restore. */
void holder_end_attempt(struct holder *holder, bool failed_at_once);

void holder_receive_from_worker(struct holder *holder, int local_rank,
                                const struct state_message *message, millis now);
/* Its connection has ended. */
void holder_lose_worker(struct holder *holder, int local_rank);
void holder_receive_from_leader(struct holder *holder, const struct state_message *message,
                                millis now);

/* Call it even if the copy has failed, since the step still survives a worker. */
void holder_replicated(struct holder *holder, struct snapshot_id id, struct part_id part);
/* For another node's part. NULL if it is of no current run, or if there is no memory. */
struct slot *holder_begin_replica(struct holder *holder, const struct state_message *request);
void holder_end_replica(struct holder *holder, struct slot *slot, bool is_complete);

/* The directory has that snapshot. */
void holder_note_saved(struct holder *holder, struct snapshot_id id);
/* Frees all memory, for a script that is done with this directory. */
void holder_drop_all(struct holder *holder);
bool holder_is_rejected(const struct holder *holder, struct snapshot_id id);
