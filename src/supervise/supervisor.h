/* The supervisor: the process that runs the job. This file sets up its event loop, signals, files
 * and sockets, starts the runner, and closes them all in order when the job is over. */
#pragma once

#include "job/spec.h"

#include <signal.h>
#include <stdatomic.h>

/* In memory that the guardian and the supervisor share. */
struct guardian_shared {
    /* When the guardian is to kill the workers, should the supervisor be stuck. */
    _Atomic millis fence_at;
    /* The supervisor has opened its directories, which can block, and now acts on signals. */
    atomic_bool handles_signals;
    /* -1 until the end. A thread that waits for a hung disk can keep it from being reaped. */
    atomic_int status;
};

struct guardian_link {
    pid_t guardian;
    int fd; /* a pipe with a byte for each signal, which ends when the guardian does */
    sigset_t stop_signals; /* those that stop the job */
    sigset_t read_signals; /* all that are blocked to be read, SIGCHLD included */
    struct guardian_shared *shared;
};

/* Returns the job's exit status, when no descendant is left. */
int supervisor_run(const struct job_spec *spec, const struct guardian_link *link);
