/* Checks the workers' GPUs for hardware faults through NVML: Xid events, uncorrected ECC errors,
 * failed row remapping and the driver's recovery action. These calls may hang, unless noted. */
#pragma once

#include "observe/gpu_set.h"
#include "observe/node_status.h"

struct gpu_health;

/* NULL where there is no NVML, or none of the GPUs. */
struct gpu_health *gpu_health_open(const struct gpu_request *request);
void gpu_health_close(struct gpu_health *health);

/* From now on, old faults count even if no worker has been seen on a GPU. */
void gpu_health_assume_gpu_job(struct gpu_health *health);
/* What makes one of the workers' GPUs unfit for work, or NULL. The text lasts until it is closed.
 * A fault on a GPU that no worker has been seen on may count only in a check `before_start`. */
const char *gpu_health_find_fault(struct gpu_health *health, bool before_start);
/* An error that the last check did not count as a fault, or NULL. It lasts until the next. */
const char *gpu_health_take_warning(struct gpu_health *health);

/* Whether the call under way is about a GPU that no worker uses. It is for any thread, and does not
 * hang. */
bool gpu_health_is_querying_unused(const struct gpu_health *health);

/* Of the GPUs that workers use. The caller frees the array, whose texts last as `health` does. */
struct gpu_sample *gpu_health_sample(const struct gpu_health *health, int *count);
