/* Checks the workers' GPUs for hardware faults through NVML: Xid events, uncorrected ECC errors,
 * failed row remapping and the driver's recovery action. These calls may hang, unless noted.
 *
 * A script may choose any GPU that it can see, so the plan gives only a first guess at which ones
 * are the workers', and NVML's list of each GPU's processes corrects it. */
#pragma once

#include "base/strlist.h"
#include "observe/node_status.h"

#include <sys/types.h>

/* The labels are as in CUDA_VISIBLE_DEVICES. */
struct gpu_request {
    struct strlist visible;  /* none means all */
    struct strlist assigned; /* those that the plan gives to a worker */
    bool may_use_all;
    bool precedes_workers;        /* the first check comes before any has run */
    bool is_in_bus_order;         /* CUDA has been told to number GPUs as NVML does */
    bool (*is_worker)(pid_t pid); /* or one of its children; called in the watch's thread */
};

struct gpu_health;

/* NULL where there is no NVML, or none of the GPUs. */
struct gpu_health *gpu_health_open(const struct gpu_request *request);
void gpu_health_close(struct gpu_health *health);

struct gpu_check {
    const char *fault;   /* what makes one of the workers' GPUs unfit for work, or NULL */
    const char *warning; /* an error that is no fault, or NULL; it lasts until the next check */
    struct gpu_sample *samples; /* of the GPUs in use, if there is no fault; the caller frees it */
    int sample_count;
};

/* A fault on a GPU that no worker has been seen on may count only in a check `before_start`. Once
 * `is_gpu_job`, old faults count even if no worker has been seen on any GPU. The result's other
 * texts last as long as `health`. */
struct gpu_check gpu_health_check(struct gpu_health *health, bool before_start, bool is_gpu_job);

/* Whether the call under way is about a GPU that no worker uses. It is for any thread, and does not
 * hang. */
bool gpu_health_is_querying_unused(const struct gpu_health *health);
