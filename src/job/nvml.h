/* NVIDIA's management library, loaded at run time so that building needs no CUDA. */
#pragma once

#include <stdbool.h>

struct nvml;
struct nvml_gpu;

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

/* NULL when there is no driver, or it does not answer. */
struct nvml *nvml_open(void);
void nvml_close(struct nvml *nvml);

int nvml_count(const struct nvml *nvml);

/* The GPU that an entry of CUDA_VISIBLE_DEVICES names (an index, a UUID or the start of one, or a
 * MIG device, whose parent is returned), or NULL. */
struct nvml_gpu *nvml_find(const struct nvml *nvml, const char *label);

struct gpu_identity nvml_identify(const struct nvml *nvml, struct nvml_gpu *gpu);
bool nvml_sample(const struct nvml *nvml, struct nvml_gpu *gpu, struct gpu_usage *usage);
