/* The event loop that turns exits, signals and time into the lifecycle's inputs, and obeys it. */
#pragma once

#include "job/spec.h"

#include <signal.h>

struct guardian_link {
    pid_t guardian;
    int fd;            /* brings a byte for each signal, and ends when the guardian does */
    sigset_t stopping; /* the signals that stop the job */
    sigset_t awaited;  /* all that are blocked to be read, SIGCHLD included */
};

/* Returns the job's exit status, when no descendant is left. */
int supervisor_run(const struct job_spec *spec, const struct guardian_link *link);
