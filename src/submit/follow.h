/* The follow loop: what `longboat submit` does from a job's start to its end, on any cluster.
 *
 * The back end streams the launchers' output on the submit loop (interrupts.h). This loop polls the
 * job's state, more rarely the longer nothing changes, and logs why the job waits. The first
 * interrupt stops the job, a second Ctrl-C kills it, and a third stops following. */
#pragma once

#include "submit/back_end.h"

struct follower;

/* A back end's part. After a failure with ERROR_UNAVAILABLE the call is repeated later. After any
 * other, the job is left running. */
struct follow_ops {
    millis min_poll_interval, max_poll_interval;
    bool outlives_terminal; /* SIGHUP leaves the job running */

    /* Starts to show the job's output. The other calls get what it returns. */
    void *(*attach)(struct follower *follower, struct submission *submission,
                    const struct job_record *record);
    /* The state's `detail` is logged when it changes. `arena` lasts until the next call. */
    bool (*poll)(void *job, struct arena *arena, struct submission_state *state,
                 struct error *error);
    /* `signal` is the one that this process got, or SIGKILL. */
    bool (*stop)(void *job, int signal, struct error *error);
    /* Shows the rest of the output, and frees the job. */
    void (*detach)(void *job);
};

/* Returns the exit status, and records it if the job has ended. */
int follow_job(struct submission *submission, struct job_record *record);

/* Something has happened, so the polls are to be frequent again. */
void follower_poll_soon(struct follower *follower);
/* For a back end to call while a slow reader of the output blocks the loop. It logs nothing. */
void follower_forward_interrupts(struct follower *follower);
