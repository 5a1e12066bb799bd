/* The runner's state machine: when this node starts, waits for, stops and kills its workers.
 *
 * It does no I/O. runner_fsm_step() takes an event and the time, and returns the actions that
 * runner.c then performs. A table in runner_fsm.c answers every pair of state and event.
 *
 *   IDLE --prepare--> PREFLIGHT --passed--> READY --start--> RUNNING
 *    ^                                                          |
 *    |               +------------------------------------------+------------------+
 *    |               | trainers done       failure, stop, signal|       a victim's |
 *    |               v                                          v          failure v
 *    |        AWAITING_HELPERS ---time-out, or as RUNNING--> STOPPING <-- AWAITING_CAUSE
 *    |                                                        |    |
 *    |                     workers gone, other processes left |    | --shutdown-timeout
 *    |                                                        v    |
 *    |          ENDING_LEFTOVERS <--time-out-- AWAITING_LEFTOVERS  |
 *    |                 |                                           v
 *    |                 +-----------------time-out-------------> KILLING
 *    |                                                             |
 *    +----------------- no process left, or --kill-timeout --------+
 *
 * An attempt only moves forward, and skips the states that it does not need: a kill leads straight
 * to KILLING, and it ends from any state once no process is left. A cancel leads from PREFLIGHT or
 * READY back to IDLE. Each attempt ends exactly once, and in bounded time once it is stopping. */
#pragma once

#include "job/outcome.h"
#include "job/spec.h"
#include "rendezvous/message.h"

enum runner_state {
    RUNNER_IDLE,      /* no attempt; waiting for the coordinator */
    RUNNER_PREFLIGHT, /* checking the node and writing the attempt's files */
    RUNNER_READY,     /* waiting for the other nodes' preflights */
    RUNNER_RUNNING,
    RUNNER_AWAITING_HELPERS,   /* the trainers have finished; servers may exit by themselves */
    RUNNER_AWAITING_CAUSE,     /* only victims have failed; the cause gets time to show itself */
    RUNNER_STOPPING,           /* the workers were signalled, and have their grace time */
    RUNNER_AWAITING_LEFTOVERS, /* the workers are gone; their leftover processes may follow */
    RUNNER_ENDING_LEFTOVERS,   /* the leftover processes were sent SIGTERM */
    RUNNER_KILLING,
    RUNNER_STATE_COUNT,
};

/* The other processes of an attempt whose workers have all exited. */
enum leftovers {
    LEFTOVERS_NONE,
    LEFTOVERS_RUNNING,
    LEFTOVERS_FINISHING, /* still acting on our signal, as a trainer behind a wrapper script does */
};

enum runner_event_kind {
    RUNNER_EVENT_NONE, /* never passed to runner_fsm_step() */
    /* From the coordinator. */
    RUNNER_EVENT_PREPARE,
    RUNNER_EVENT_START,          /* has `may_restart` */
    RUNNER_EVENT_CANCEL,         /* the generation or the job is over, or the preflight failed */
    RUNNER_EVENT_REMOTE_FAILURE, /* has `failure` */
    RUNNER_EVENT_TRAINERS_DONE,  /* on all nodes */
    RUNNER_EVENT_STOP,           /* has `signal`, `cause` and `ends_job` */
    RUNNER_EVENT_KILL,
    /* From this node's processes. */
    RUNNER_EVENT_PREFLIGHT_PASSED,
    RUNNER_EVENT_WORKER_FAILED, /* has `failure` */
    RUNNER_EVENT_COMPLETION,    /* has `completion` */
    RUNNER_EVENT_WORKERS_GONE,  /* has `leftovers` */
    /* From the parameter servers, on any node. */
    RUNNER_EVENT_SAVE_PROGRESS, /* has `save_is_done` */
    /* From the user. */
    RUNNER_EVENT_SIGNAL, /* has `signal`, which is one that stops the job */
    RUNNER_EVENT_SUSPEND,
    RUNNER_EVENT_RESUME,

    RUNNER_EVENT_TIMER, /* `wake_at` has come */
    RUNNER_EVENT_COUNT,
};

struct runner_event {
    enum runner_event_kind kind;
    int signal;
    enum stop_cause cause;
    bool ends_job;
    bool save_is_done;
    bool may_restart; /* a restart is left, should this attempt fail */
    enum failure_kind failure;
    enum completion completion;
    enum leftovers leftovers;
};

enum runner_action_kind {
    ACTION_START_PREFLIGHT,
    ACTION_CANCEL_PREFLIGHT,
    ACTION_START_WORKERS,
    ACTION_SUSPEND_WORKERS, /* value: false to resume them */
    ACTION_STOP_WATCHDOG,
    ACTION_REPORT_FAILURE,    /* value: enum failure_kind */
    ACTION_REPORT_COMPLETION, /* value: enum completion */
    ACTION_LEAVE_JOB,         /* value: the signal */
    ACTION_FORCE_LEAVE,
    ACTION_SAMPLE_WORKERS,  /* read their main threads soon, in the background */
    ACTION_EXAMINE_WORKERS, /* find those that have raised, before a signal hides it */
    ACTION_SIGNAL_WORKERS,  /* value: the signal */
    ACTION_TERMINATE_LEFTOVERS,
    ACTION_KILL,           /* one round; answer with RUNNER_EVENT_WORKERS_GONE if they are */
    ACTION_END_ATTEMPT,    /* value: whether processes may have outlasted SIGKILL. Always last. */
    ACTION_LOG_GRACE_TIME, /* value: the signal */
    ACTION_LOG_WAIT,
    ACTION_LOG_KILL,
};

struct runner_action {
    enum runner_action_kind kind;
    int value;
};

enum {
    MAX_RUNNER_ACTIONS = 8
};

/* To be performed in order. */
struct runner_actions {
    struct runner_action items[MAX_RUNNER_ACTIONS];
    int count;
};

/* What has gone wrong in an attempt, on any node. A later entry takes the place of an earlier. */
enum attempt_fault {
    FAULT_NONE,
    FAULT_NODE_LOST,
    FAULT_WORKER_FAILED,
    FAULT_HANG,
};

struct runner_attempt_state {
    bool may_restart;
    enum attempt_fault fault;
    enum completion completion; /* as reported to the coordinator */
    int signal;                 /* the last that the workers were sent, or 0 */
    bool kills_stuck;           /* workers that cannot act on it lose their grace time */
    bool has_lost_peer;         /* by then, so a save that waits in a collective will not finish */
    bool kill_requested;
    millis grace_end; /* of RUNNER_STOPPING. A server's last save extends it; a worker's checkpoint
                         does not. */
    millis saving_at; /* when the save that is under way last made progress, or NEVER */
};

struct runner_fsm {
    const struct lifecycle_config *config;
    enum runner_state state;
    millis deadline;    /* of the state, or NEVER */
    millis log_wait_at; /* when to tell the user what the state waits for, or NEVER */
    millis wake_at;     /* when RUNNER_EVENT_TIMER is due, or NEVER */

    int stop_signal;   /* the first that this launcher received, or 0 */
    bool is_suspended; /* by Ctrl-Z */
    millis resumed_at; /* when it last ceased to be, or 0 */
    millis paused_at;  /* since when the deadlines have stood still, or NEVER */

    struct runner_attempt_state attempt; /* the latest, also after its end */
};

void runner_fsm_init(struct runner_fsm *fsm, const struct lifecycle_config *config);
struct runner_actions runner_fsm_step(struct runner_fsm *fsm, struct runner_event event,
                                      millis now);

static inline bool runner_fsm_has_attempt(const struct runner_fsm *fsm)
{
    return fsm->state >= RUNNER_RUNNING;
}

/* Whether there are workers, and they have not been told to stop. */
static inline bool runner_fsm_is_active(const struct runner_fsm *fsm)
{
    return runner_fsm_has_attempt(fsm) && fsm->state < RUNNER_STOPPING;
}

/* The same, and no failure is known. */
static inline bool runner_fsm_is_healthy(const struct runner_fsm *fsm)
{
    return fsm->state == RUNNER_RUNNING || fsm->state == RUNNER_AWAITING_HELPERS;
}
