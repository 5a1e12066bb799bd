/* Watches the job's GPUs for faults of the hardware, and samples their use. A failing GPU can hang
 * any call to its driver, so a thread makes them all. Without NVML that ends at once. */
#pragma once

#include "base/loop.h"
#include "observe/gpu_health.h"

struct gpu_watch;

/* `on_fault` is called in the loop, once, and before the callback of a check that finds the fault.
 * Either may stop the watch. */
struct gpu_watch *gpu_watch_start(uv_loop_t *loop, const struct gpu_request *request,
                                  millis timeout, void (*on_fault)(void *context, const char *text),
                                  void *context);

/* Such as "GPU 1 has fallen off the bus (Xid 79)", or NULL. */
const char *gpu_watch_fault(struct gpu_watch *watch);

/* A worker has failed with an error about a GPU, so the job does not train on CPUs. */
void gpu_watch_note_gpu_error(struct gpu_watch *watch);

/* Requests a check before the workers start. Calls back in the loop when it is done, or after the
 * watch's timeout, which is a fault. A new request replaces the one before. */
void gpu_watch_check(struct gpu_watch *watch, loop_callback *on_checked, void *context);

/* The latest samples. There are none after a fault, when the driver is released for a reset. */
struct gpu_sample *gpu_watch_usage(struct gpu_watch *watch, struct arena *arena, int *count);

/* Takes NULL too. */
void gpu_watch_stop(struct gpu_watch *watch);
