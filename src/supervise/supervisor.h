/* The supervising process: its event loop, its signals, and what lasts for the whole job. */
#pragma once

#include "job/spec.h"

#include <signal.h>
#include <stdatomic.h>

/* In memory that both processes share. */
struct shared_state {
    _Atomic millis
        fence_at; /* when the guardian is to kill the workers, if the supervisor is stuck */
    atomic_bool takes_signals; /* the supervisor has opened its directories, which can block */
    /* -1 until the end. A thread that waits for a hung disk can keep a process from being reaped.
     */
    atomic_int status;
};

struct guardian_link {
    pid_t guardian;
    int fd;            /* brings a byte for each signal, and ends when the guardian does */
    sigset_t stopping; /* the signals that stop the job */
    sigset_t awaited;  /* all that are blocked to be read, SIGCHLD included */
    struct shared_state *shared;
};

/* Returns the job's exit status, when no descendant is left. */
int supervisor_run(const struct job_spec *spec, const struct guardian_link *link);
