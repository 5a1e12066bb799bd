/* Starts the GPU watch on the GPUs that the plan gives to this node's workers. */
#pragma once

#include "job/generation.h"
#include "observe/gpu_watch.h"
#include "supervise/supervisor_state.h"

/* A job with one node and no restart is left to find out about a bad GPU by itself. */
bool gpu_faults_stop_node(const struct job_spec *spec);
/* NULL if no worker here can use a GPU. A fault is reported to the coordinator, or only logged. */
struct gpu_watch *worker_gpus_watch(struct supervisor_state *supervisor,
                                    const struct generation *generation);
