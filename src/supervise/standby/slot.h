/* One local rank's pair of interpreters: the worker that runs the script, and its standby. At a
 * restart the standby takes over and becomes the worker. */
#pragma once

#include "supervise/standby/shim.h"

enum standby_state {
    STANDBY_NONE,
    STANDBY_PREPARING,
    STANDBY_READY,
};

/* It must not move. */
struct standby_slot {
    const struct supervisor_state *supervisor;
    loop_callback *on_change; /* of `state` */
    void *context;

    struct shim shims[2];
    struct shim *worker, *standby; /* point into `shims`, and swap at a takeover */
    int attempt, rank;
    bool is_taking_over; /* the worker has not reported yet that it runs the script */

    enum standby_state state;
    char why_none[MAX_SHIM_LINE_LENGTH]; /* empty if nothing is wrong */
    millis retry_at;                     /* the earliest time for the next standby */
    int deaths;
};

void slot_init(struct standby_slot *slot, const struct supervisor_state *supervisor,
               loop_callback *on_change, void *context);
void slot_close(struct standby_slot *slot);

/* 0 if there is none. One that has been killed counts until it is reaped. */
static inline pid_t slot_standby_pid(const struct standby_slot *slot)
{
    return slot->standby->process.pid;
}

void slot_start_standby(struct standby_slot *slot, const struct plan *plan,
                        const struct worker_plan *worker);
/* Kills the standby, if there is one. */
void slot_drop_standby(struct standby_slot *slot, const char *why, millis retry_at);
void slot_note_standby_exit(struct standby_slot *slot, int wait_status);

/* Warm if it can be. Otherwise it logs why, unless it is to be `quiet`. */
struct worker_process slot_start_worker(struct standby_slot *slot, const struct worker_plan *worker,
                                        const struct env *env, bool quiet);
/* Kills a standby that will not take over, so that the worker is started cold. */
void slot_check_takeover(struct standby_slot *slot, millis waited);
/* Returns whether the worker was a standby that never came to run the script. */
bool slot_note_worker_exit(struct standby_slot *slot, int wait_status);
