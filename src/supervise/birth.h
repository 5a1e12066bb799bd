/* Starting a process for a worker's place, with the pipes or terminals for its output. */
#pragma once

#include "job/plan.h"
#include "supervise/supervisor_state.h"

struct newborn {
    pid_t pid; /* -1, with errno set, if it could not be started */
    /* Our ends. That of standard error is -1 when it shares standard output's. */
    int outputs[CHANNEL_COUNT];
};

struct newborn give_birth(const struct supervisor_state *context, const struct worker_plan *plan,
                          const struct env *env, const int *kept_fds, int kept_count);
void newborn_close_outputs(struct newborn *newborn);
