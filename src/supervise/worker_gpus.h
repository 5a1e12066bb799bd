/* Starts the GPU watch on the GPUs that the plan gives to this node's workers. */
#pragma once

#include "job/generation.h"
#include "observe/gpu_watch.h"
#include "supervise/supervisor_state.h"

/* NULL if no worker here can use a GPU. The rest is as for gpu_watch_start(). */
struct gpu_watch *worker_gpus_watch(const struct supervisor_state *supervisor,
                                    const struct generation *generation,
                                    void (*on_fault)(void *context, const char *text),
                                    void *context);
