/* The variables that PyTorch reads, which workers get from more than one dialect. */
#pragma once

#include "job/plan.h"

void torch_set_job_env(const struct plan *plan, struct env *env, const char *role);

/* Set `worker->error_file` first. */
void torch_set_worker_env(struct worker_plan *worker);
