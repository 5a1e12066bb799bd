/* When to wait, stop, kill, restart and give up.
 *
 * This is a state machine with no I/O: it takes an input and the time, and returns orders.
 *
 *   RUNNING -> SEEKING_CAUSE -> STOPPING -> LINGERING -> CLEARING -> KILLING -> JUDGING
 *      ^                                                                           |
 *      +------------------------------- BACKING_OFF <------------------------------+-> DONE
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
    PHASE_JUDGING, /* waiting for the attempt's verdict */
    PHASE_BACKING_OFF,
    PHASE_DONE,
};

/* What is left of an attempt whose workers have all exited. */
enum remains {
    REMAINS_NONE,
    REMAINS_STRAYS,
    REMAINS_FINISHING, /* children of a wrapper script, say, still acting on our signal */
};

enum input_kind {
    INPUT_TIME,          /* `wake_at` has come */
    INPUT_FAILURE,       /* a worker failed for a reason of its own */
    INPUT_VICTIM,        /* a worker failed because it lost its peers */
    INPUT_TRAINERS_DONE, /* all trainers exited with 0, and some helper runs */
    INPUT_REMAINS,       /* no worker runs; value: enum remains */
    INPUT_SIGNAL,        /* the job is to stop; value: the signal */
    INPUT_SUSPEND,       /* Ctrl-Z: time stands still */
    INPUT_RESUME,
    INPUT_ABANDONED,    /* the process that the user started is gone */
    INPUT_START_FAILED, /* value: the exit status */
    INPUT_VERDICT,      /* value: the attempt's exit status */
};

struct input {
    enum input_kind kind;
    int value;
};

/* At most one of `kill`, `judge` and `start` is set. */
struct orders {
    int signal_workers; /* a signal, or 0 */
    bool signal_strays;
    bool kill;    /* answer with INPUT_REMAINS */
    bool explain; /* tell the user what this phase is waiting for */
    bool judge;   /* answer with INPUT_VERDICT */
    bool start;
};

enum outcome {
    OUTCOME_OPEN,
    OUTCOME_SUCCEEDED,
    OUTCOME_FAILED, /* with no restart left */
    OUTCOME_FATAL_STATUS,
    OUTCOME_SIGNALLED,
    OUTCOME_START_FAILED,
    OUTCOME_UNKILLABLE,
};

struct lifecycle {
    const struct lifecycle_rules *rules;
    enum phase phase;
    millis deadline; /* of the phase */
    millis explain_at;
    millis wake_at;
    millis started_at;
    millis suspended_at; /* or NEVER */
    int restarts;
    bool trained; /* the trainers have finished, so a restart would only do their work again */
    int crashes_in_a_row;
    millis backoff;    /* before the coming restart */
    int stop_signal;   /* the first that was received */
    int passed_signal; /* the last that workers were sent */
    enum outcome outcome;
    int status;
};

/* Begins with the order to start. */
struct orders lifecycle_begin(struct lifecycle *lifecycle, const struct lifecycle_rules *rules,
                              millis now);
struct orders lifecycle_step(struct lifecycle *lifecycle, struct input input, millis now);
