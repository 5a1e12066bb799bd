/* NVIDIA's management library, loaded at run time so that building needs no CUDA. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct nvml;
struct nvml_gpu;

/* In place of the number of a MIG GPU instance. */
#define NVML_WHOLE_GPU 0xFFFFFFFFU

struct gpu_identity {
    unsigned index;
    char uuid[96];
    char name[96];
    char driver[80];
    char pci_address[32]; /* as in /sys/bus/pci/devices; empty when it is not known */
};

struct gpu_usage {
    unsigned busy_percent;
    unsigned long long total_mib;
    unsigned long long used_mib;
    unsigned long long free_mib;
};

/* The driver's recovery actions that restarting the program cannot replace. */
enum gpu_recovery {
    GPU_NEEDS_NOTHING,
    GPU_NEEDS_RESET,
    GPU_NEEDS_BUS_RESET,
    GPU_NEEDS_REBOOT,
};

/* An Xid is the driver's number for an error. */
struct gpu_xid {
    struct nvml_gpu *gpu;
    unsigned long long number;
    unsigned instance;
};

/* What a GPU or its driver does not report is false. */
struct gpu_condition {
    bool is_lost, remapping_failed;
    enum gpu_recovery recovery;
    bool counts_errors;
    unsigned long long uncorrected_errors; /* of its memory, since the driver was loaded */
};

/* NULL when there is no driver, or it fails to initialise. */
struct nvml *nvml_open(void);
void nvml_close(struct nvml *nvml);

/* Counts the GPUs that this user may open. Indices number only those too. */
int nvml_count(const struct nvml *nvml);

/* The GPU that an entry of CUDA_VISIBLE_DEVICES names (an index, a UUID or the start of one, or a
 * MIG device, whose parent is returned), or NULL. */
struct nvml_gpu *nvml_find(const struct nvml *nvml, const char *label);
/* The number of the GPU instance that such an entry names, or NVML_WHOLE_GPU. */
unsigned nvml_find_instance(const struct nvml *nvml, const char *label);
bool nvml_uses_mig(const struct nvml *nvml, struct nvml_gpu *gpu);

/* Calls `visit` for each process that has a CUDA context on the GPU. False if the driver does not
 * list them. In a container it may give the host's pids. */
typedef void gpu_process_visitor(void *context, pid_t pid, unsigned instance);
bool nvml_list_processes(const struct nvml *nvml, struct nvml_gpu *gpu, gpu_process_visitor *visit,
                         void *context);

struct gpu_identity nvml_identify(const struct nvml *nvml, struct nvml_gpu *gpu);
bool nvml_sample(const struct nvml *nvml, struct nvml_gpu *gpu, struct gpu_usage *usage);

/* Whether nvml_find() fails for `label` because that GPU has fallen off the bus. */
bool nvml_is_lost(const struct nvml *nvml, const char *label);
struct gpu_condition nvml_query_condition(const struct nvml *nvml, struct nvml_gpu *gpu);

/* Starts queueing this GPU's Xids. */
void nvml_listen_for_xids(struct nvml *nvml, struct nvml_gpu *gpu);
/* Takes the oldest from the queue, or waits for one for at most `timeout` milliseconds. */
bool nvml_next_xid(const struct nvml *nvml, unsigned timeout, struct gpu_xid *xid);
