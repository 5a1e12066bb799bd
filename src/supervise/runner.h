/* Runs this node's attempts: obeys the coordinator and the lifecycle, and reports to the first. */
#pragma once

#include "base/loop.h"
#include "observe/gpu_log.h"
#include "rendezvous/node.h"
#include "supervise/deferral.h"
#include "supervise/dying.h"
#include "supervise/failure/collect.h"
#include "supervise/failure/exit_watch.h"
#include "supervise/preflight.h"
#include "supervise/retention.h"
#include "supervise/server_link.h"
#include "supervise/stuck.h"
#include "supervise/watch/watchdog.h"

#include <stdatomic.h>

struct runner {
    const struct supervisor_state *supervisor;
    _Atomic millis *fence_at; /* shared with the guardian */
    struct node *node;
    struct timer *timer, *absence_timer;
    struct lifecycle lifecycle;
    struct attempt attempt;
    struct preflight preflight;
    struct watchdog watchdog;
    struct query_client *query_client;
    struct stuck_watch stuck;
    struct deferrals deferrals;
    struct dying_watch dying;
    struct exit_watch exits;
    struct retention retention;
    struct server_link servers;
    struct gpu_log *gpu_log;
    struct gpu_watch *gpu_watch; /* NULL until it is of use */
    bool has_sought_gpus;

    bool has_started;
    bool suspended;
    millis resumed_at;
    bool has_examined; /* the running workers, after this attempt's first failure */
    bool is_hung;
    bool is_killed;           /* this attempt, with no grace time */
    bool may_go_on;           /* with another attempt, after this one has been stopped */
    bool is_after_crash;      /* and collectives that the workers are in will never complete */
    enum completion progress; /* as reported, in this attempt */
    struct worker_activity
        last_activity;                /* of an attempt that is over here, and may go on elsewhere */
    struct error_source error_source; /* of the last failure here */

    struct error error; /* why an attempt could not be started or cleared */
    int stop_signal;    /* the first that this launcher received */
    int status;
};

/* Stops the loop when the job is over. */
void runner_start(struct runner *runner, const struct supervisor_state *context,
                  _Atomic millis *fence_at);
void runner_close(struct runner *runner);

/* Starts it, if it does not run yet. */
struct gpu_watch *runner_gpu_watch(struct runner *runner);

void runner_reap(struct runner *runner);
/* A save of the tables has made progress, on any node. */
void runner_note_save(struct runner *runner, bool is_done);
/* For a signal that stops the job. */
void runner_stop(struct runner *runner, int signal);
/* For one that the workers get, and live through. */
void runner_pass_on(struct runner *runner, int signal);
void runner_suspend(struct runner *runner, bool suspended);
/* The process that the user started is gone. */
void runner_abandon(struct runner *runner);
