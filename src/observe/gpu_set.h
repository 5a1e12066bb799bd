/* Which of a node's GPUs its workers use. A script may choose any GPU that it can see, so the plan
 * gives only a first guess, and NVML's list of each GPU's processes corrects it. Any of these calls
 * may hang in the driver. */
#pragma once

#include "base/strlist.h"
#include "job/nvml.h"

#include <stdatomic.h>
#include <stdint.h>

/* The labels are as in CUDA_VISIBLE_DEVICES. */
struct gpu_request {
    struct strlist visible;  /* none means all */
    struct strlist assigned; /* those that the plan gives to a worker */
    bool may_use_all;
    bool precedes_workers;        /* the first check comes before any has run */
    bool is_in_bus_order;         /* CUDA has been told to number GPUs as NVML does */
    bool (*is_worker)(pid_t pid); /* or one of its children; called in the watch's thread */
};

enum gpu_guess {
    GPU_UNUSED,
    GPU_POSSIBLE, /* counts as used until a worker is seen on any GPU */
    GPU_ASSIGNED, /* counts as used until a worker is seen on one that was not assigned */
};

struct gpu {
    struct nvml_gpu *handle; /* NULL if it was lost before it could be found */
    struct gpu_identity identity;
    const char *name; /* for messages */
    enum gpu_guess guess;
    bool uses_mig;
    uint64_t instances; /* a bit for each MIG instance of the job's; none if they are not known */
    bool has_had_worker;
    int processes; /* of any user, at the last update; -1 if the driver did not list them */
};

struct gpu_set {
    struct arena arena;
    const struct nvml *nvml;
    bool (*is_worker)(pid_t pid);
    struct gpu *gpus; /* all that the workers could use */
    int count;
    bool has_seen_worker, has_seen_unassigned;
    atomic_bool is_querying_unused; /* a call about a GPU that is not in use is under way */
};

void gpu_set_open(struct gpu_set *set, const struct nvml *nvml, const struct gpu_request *request);
void gpu_set_close(struct gpu_set *set);

/* Lists the processes on each GPU. */
void gpu_set_update(struct gpu_set *set);
bool gpu_set_uses(const struct gpu_set *set, const struct gpu *gpu);
/* False only for a MIG instance that is known to be another job's. */
bool gpu_shares_instance(const struct gpu *gpu, unsigned instance);
