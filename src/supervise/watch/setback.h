/* Warns when a script with no training state has gone far back after a restart, as its heartbeats
 * show. Each node goes by its own workers. */
#pragma once

#include "supervise/attempt.h"
#include "supervise/state/service.h"

struct setback_watch {
    const struct attempt *attempt;
    const struct state_service *states;
    struct timer *timer;
    struct heartbeat_summary before; /* of the last attempt that made steps; or zeroed */
    bool has_judged;                 /* this attempt */
    bool is_blind; /* the steps start again in each epoch or process, and so show nothing */
};

void setback_watch_init(struct setback_watch *watch, uv_loop_t *loop, const struct attempt *attempt,
                        const struct state_service *states);
void setback_watch_close(struct setback_watch *watch);

/* A worker has begun to send them. */
void setback_watch_note_heartbeats(struct setback_watch *watch);
/* Call it before the attempt is closed. */
void setback_watch_end_attempt(struct setback_watch *watch);

/* The rule, which does no I/O. */

/* Whether the step numbers have never gone down, as they do if they count within an epoch. */
bool heartbeats_only_rise(const struct heartbeat_summary *beats);
/* The step from which such heartbeats went on, or -1 if it is too early to tell. */
int64_t heartbeats_first_step(const struct heartbeat_summary *beats);
bool is_far_back(const struct heartbeat_summary *before, int64_t step);
