/* Paddle replaces the signal handlers with which Python shows the line of a crash. Its workers get
 * a few lines of start-up code that put them back. */
#pragma once

#include "base/env.h"
#include "supervise/supervisor_state.h"

struct crash_file {
    const char *path;
    const char *text;
};

/* Made from python/crashes, which has one file. */
extern const struct crash_file crash_files[];

/* Adds that code to a worker's `env`, if it has a use for it and it can be written. */
void fault_handler_protect(const struct supervisor_state *supervisor, struct env *env);
