/* When to wait for, stop and kill the workers of one attempt on this node.
 *
 * This is a state machine with no I/O: it takes an input and the time, and returns orders.
 *
 *   RUNNING -> SEEKING_CAUSE -> STOPPING -> LINGERING -> CLEARING -> KILLING -> OVER
 *
 * An attempt skips the phases that it has no use for. One whose trainers finish before its servers
 * goes through WINDING_DOWN in the place of SEEKING_CAUSE. */
#pragma once

#include "job/spec.h"

enum phase {
    PHASE_RUNNING,
    PHASE_WINDING_DOWN,  /* the trainers have finished, and their helpers may exit by themselves */
    PHASE_SEEKING_CAUSE, /* only victims have exited, and the others are left alone for a while */
    PHASE_STOPPING,      /* the workers were signalled, and have their grace time */
    PHASE_LINGERING,     /* the workers are gone, and what they left may be about to follow */
    PHASE_CLEARING,      /* what they left was sent SIGTERM */
    PHASE_KILLING,
    PHASE_OVER, /* as it also is before the first attempt */
};

/* What is left of an attempt whose workers have all exited. */
enum leftovers {
    LEFTOVERS_NONE,
    LEFTOVERS_RUNNING,
    LEFTOVERS_FINISHING, /* children of a wrapper script, say, still acting on our signal */
};

/* The workers that they speak of may be on any node. */
enum input_kind {
    INPUT_TIME,          /* `wake_at` has come */
    INPUT_FAILURE,       /* a worker failed for a reason of its own, or the membership changes */
    INPUT_VICTIM,        /* a worker failed because it lost its peers */
    INPUT_TRAINERS_DONE, /* all trainers exited with 0 */
    INPUT_SAVING,        /* a save of the tables has made progress */
    INPUT_SAVED,
    INPUT_LEFTOVERS, /* no worker runs here; value: enum remains */
    INPUT_SIGNAL,    /* the job is to stop; value: the signal */
    INPUT_KILL,      /* with no grace */
    INPUT_SUSPEND,   /* Ctrl-Z: time stands still */
    INPUT_RESUME,
};

struct input {
    enum input_kind kind;
    int value;
};

/* At most one of `kill` and `judge` is set. */
struct lifecycle_actions {
    int signal_workers; /* a signal, or 0 */
    bool signal_strays;
    bool kill;    /* answer with INPUT_LEFTOVERS */
    bool explain; /* tell the user what this phase is waiting for */
    bool judge;   /* the attempt is over */
    bool give_up; /* with that: whatever is left has outlasted SIGKILL */
};

struct lifecycle {
    const struct lifecycle_config *rules;
    enum phase phase;
    millis deadline;  /* of the phase */
    millis grace_end; /* of PHASE_STOPPING. The time that saves take does not count. */
    millis saving_at; /* when the save that is under way last made progress, or NEVER */
    millis explain_at;
    millis wake_at;
    millis suspended_at; /* or NEVER */
    int passed_signal;   /* the last that workers were sent */
};

void lifecycle_init(struct lifecycle *lifecycle, const struct lifecycle_config *rules);
/* Call it when an attempt starts. */
void lifecycle_begin(struct lifecycle *lifecycle);
struct lifecycle_actions lifecycle_step(struct lifecycle *lifecycle, struct input input,
                                        millis now);

static inline bool lifecycle_has_signalled(const struct lifecycle *lifecycle)
{
    return lifecycle->phase >= PHASE_STOPPING;
}
