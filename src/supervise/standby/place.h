/* One worker's place: the interpreter that runs its script, and the one that waits to. */
#pragma once

#include "supervise/standby/shim.h"

enum standby_state {
    STANDBY_NONE,
    STANDBY_PREPARING,
    STANDBY_READY,
};

struct place {
    const struct supervisor_state *supervisor;
    loop_callback *on_change; /* of `state` */
    void *owner;

    struct shim shims[2];
    int live; /* which of them; the other is the standby */
    int attempt, rank;
    bool is_taking_over; /* the live one has not said yet that it runs the script */

    enum standby_state state;
    char why_none[MAX_SHIM_LINE]; /* empty if nothing is wrong */
    millis not_before;            /* for the next standby */
    int deaths;
};

/* Set the first three fields beforehand. */
void place_init(struct place *place);
static inline pid_t place_standby(const struct place *place)
{
    return place->shims[!place->live].process.pid;
}

void place_prepare(struct place *place, const struct plan *plan, const struct worker_plan *worker);
/* Kills the standby, if there is one. */
void place_give_up(struct place *place, const char *why, millis not_before);
void place_note_standby_exit(struct place *place, int wait_status);

/* Warm if it can be. Otherwise it says why, unless it is to be `quiet`. */
struct newborn place_start_worker(struct place *place, const struct worker_plan *worker,
                                  const struct env *env, bool quiet);
/* Kills a standby that will not take over, so that the worker is started cold. */
void place_watch_takeover(struct place *place, millis waited);
bool place_died_taking_over(struct place *place, int wait_status);
void place_close(struct place *place);
