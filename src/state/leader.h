/* Decides for the whole job which step is restored, which steps are whole, and when the newest is
 * saved. It runs on the first node that has trainers, and is a state machine with no I/O.
 *
 *   GATHERING --all nodes have opened--> RESTORING --all have read it--> RUNNING --> OVER
 *                                         ^     |                        ^    |
 *                                         +-----+ damage                 +----+ each round
 *
 * It keeps nothing between generations: the nodes report what they hold when they open. */
#pragma once

#include "state/message.h"

struct leader {
    void (*broadcast)(void *context, const struct state_message *message);
    void *context;
    int nodes;
    uint64_t nonce; /* for the next run */

    enum {
        LEADER_GATHERING,
        LEADER_RESTORING,
        LEADER_RUNNING,
        LEADER_OVER,
    } phase;
    /* By node. A script may open its state again, so these can come in any phase. */
    struct state_message *opens;
    bool *has_opened;
    struct arena open_arena;

    struct arena arena;
    struct holdings sources; /* less those that have turned out to be damaged */
    struct state_message plan;
    const char *damage; /* the latest, or NULL */

    bool *has_answered; /* the plan, or the round */
    int answers;
    bool must_plan_again, is_stopping;
    struct offer merged;

    struct snapshot_id whole, saved;
    millis save_interval, save_at;
};

void leader_init(struct leader *leader, int nodes, uint64_t nonce,
                 void (*broadcast)(void *context, const struct state_message *message),
                 void *context);
void leader_free(struct leader *leader);

void leader_receive(struct leader *leader, const struct state_message *message, millis now);
/* Call it at the time that leader_wake_at() gives after each call. */
void leader_tick(struct leader *leader, millis now);
millis leader_wake_at(const struct leader *leader);
