/* The shell command that a node runs before each start of its workers. */
#pragma once

#include "supervise/attempt.h"

struct pre_hook {
    pid_t pid; /* 0 unless it is running */
};

/* It gets the variables that all workers share, and writes to standard error. False if it does not
 * run, which is no reason to hold the job up. */
bool pre_hook_start(struct pre_hook *hook, const struct attempt_context *context,
                    const struct generation *generation);

/* Whether it has just exited. A failure gets a warning, as in Paddle. */
bool pre_hook_reap(struct pre_hook *hook);

void pre_hook_kill(struct pre_hook *hook);
