/* This launcher as a node of its job. It does the I/O for the member: the connection to the
 * coordinator, the timer, and each generation's ports, port check and TCP store. A job on one node
 * goes the same way, with a coordinator of its own and no socket. */
#pragma once

#include "rendezvous/member.h"

#include <uv.h>

struct node_handlers {
    /* Gets the actions of struct member_effects, except PLAN; RESTART is only to be shown. It may
     * call any function of the member. */
    void (*on_action)(void *context, const struct message *message);
    /* The member's state may have changed. */
    void (*on_state_changed)(void *context);
    /* Comes after END, when all that is left is to free the node. */
    void (*on_closed)(void *context);
};

struct node;

struct node *node_open(uv_loop_t *loop, const struct job_spec *spec,
                       const struct node_handlers *handlers, void *context);
void node_start(struct node *node);
void node_free(struct node *node);

/* Call node_rearm_timers() after a call to it from outside the handlers. */
struct member *node_member(struct node *node);
void node_rearm_timers(struct node *node);

/* It has its ranks from RELEASE until the next RESTART. */
const struct generation *node_generation(const struct node *node);

const struct resume_info *node_resume_info(const struct node *node);
/* From a process on this node. The coordinator is told too. */
void node_update_resume_state(struct node *node, int64_t serial, const char *state);
