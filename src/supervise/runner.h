/* Runs this node's attempts. It is the driver of the state machine in runner_fsm.h: it turns the
 * coordinator's messages, the workers' exits and the user's signals into events, and performs the
 * actions that come back. */
#pragma once

#include "observe/gpu_log.h"
#include "rendezvous/node.h"
#include "supervise/failure/collect.h"
#include "supervise/failure/exit_watch.h"
#include "supervise/on_event.h"
#include "supervise/preflight.h"
#include "supervise/retention.h"
#include "supervise/runner_fsm.h"
#include "supervise/server_monitor.h"
#include "supervise/server_wait.h"
#include "supervise/shutdown.h"
#include "supervise/state/service.h"
#include "supervise/watch/setback.h"
#include "supervise/watch/watchdog.h"

#include <stdatomic.h>

struct runner {
    struct supervisor_state *supervisor;
    struct runner_fsm fsm;
    struct timer *timer; /* set to the state machine's `wake_at` */
    struct node *node;
    struct query_client *query_client;
    _Atomic millis *fence_at; /* shared with the guardian */

    /* In the order of an attempt's life. */
    struct preflight preflight;
    struct attempt attempt;
    struct server_wait server_wait;
    struct server_monitor servers;
    struct watchdog watchdog;
    struct setback_watch setbacks;
    struct exit_watch exit_watch;
    struct shutdown shutdown;
    struct retention retention;
    struct state_service *states;

    struct on_event on_event;
    struct gpu_log *gpu_log;
    struct gpu_watch *gpu_watch; /* NULL until it is of use, and with no GPUs */
    bool has_looked_for_gpus;

    /* Of an attempt that is over here, and may go on elsewhere. */
    struct worker_activity last_activity;
    struct error_source error_source; /* of the last failure here */

    struct error error; /* why an attempt could not be started or cleared */
    /* The job's end, which waits for the last save of the training state. */
    struct message end;
    char *end_text;
    bool has_ended, is_node_closed, awaits_event_command;
    int status; /* the job's, once it is over */
};

/* Joins the job, and stops the loop at its end. `on_query` gets the runner as its context. */
void runner_start(struct runner *runner, struct supervisor_state *supervisor,
                  _Atomic millis *fence_at, query_handler *on_query);
/* False if a thread is blocked for good. */
bool runner_close(struct runner *runner);

/* For SIGCHLD. */
void runner_reap(struct runner *runner);
/* For a signal that stops the job. */
void runner_stop(struct runner *runner, int signal);
/* For a signal that the workers get, and live through. */
void runner_forward_signal(struct runner *runner, int signal);
void runner_suspend(struct runner *runner, bool is_suspended);
/* The guardian has died, so the workers are killed. */
void runner_abandon(struct runner *runner);

/* Starts the watch if it does not run yet. May return NULL. */
struct gpu_watch *runner_gpu_watch(struct runner *runner);
