#include "job/nvml.h"

#include "base/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These follow the library's binary interface. Each function returns 0 for success. */
struct pci_info {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

struct memory_info {
    unsigned long long total, free, used;
};

struct utilization {
    unsigned gpu, memory;
};

struct nvml {
    void *library;
    int (*init)(void);
    int (*shutdown)(void);
    int (*count)(unsigned *count);
    int (*driver)(char *text, unsigned size);
    int (*by_index)(unsigned index, struct nvml_gpu **gpu);
    int (*by_uuid)(const char *uuid, struct nvml_gpu **gpu);
    int (*parent)(struct nvml_gpu *mig, struct nvml_gpu **gpu);
    int (*index)(struct nvml_gpu *gpu, unsigned *index);
    int (*uuid)(struct nvml_gpu *gpu, char *text, unsigned size);
    int (*name)(struct nvml_gpu *gpu, char *text, unsigned size);
    int (*pci)(struct nvml_gpu *gpu, struct pci_info *info);
    int (*memory)(struct nvml_gpu *gpu, struct memory_info *info);
    int (*utilization)(struct nvml_gpu *gpu, struct utilization *rates);
};

/* An older driver may lack a function, which then counts as a failed call. */
#define CALL(nvml, function, ...) ((nvml)->function && (nvml)->function(__VA_ARGS__) == 0)

static void load(const struct nvml *nvml, void *function_pointer, const char *symbol)
{
    void *address = dlsym(nvml->library, symbol);
    memcpy(function_pointer, &address, sizeof address);
}

static void load_functions(struct nvml *nvml)
{
    load(nvml, &nvml->init, "nvmlInit_v2");
    load(nvml, &nvml->shutdown, "nvmlShutdown");
    load(nvml, &nvml->count, "nvmlDeviceGetCount_v2");
    load(nvml, &nvml->driver, "nvmlSystemGetDriverVersion");
    load(nvml, &nvml->by_index, "nvmlDeviceGetHandleByIndex_v2");
    load(nvml, &nvml->by_uuid, "nvmlDeviceGetHandleByUUID");
    load(nvml, &nvml->parent, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle");
    load(nvml, &nvml->index, "nvmlDeviceGetIndex");
    load(nvml, &nvml->uuid, "nvmlDeviceGetUUID");
    load(nvml, &nvml->name, "nvmlDeviceGetName");
    load(nvml, &nvml->pci, "nvmlDeviceGetPciInfo_v3");
    load(nvml, &nvml->memory, "nvmlDeviceGetMemoryInfo");
    load(nvml, &nvml->utilization, "nvmlDeviceGetUtilizationRates");
}

struct nvml *nvml_open(void)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!library)
        return NULL;
    struct nvml *nvml = xcalloc(1, sizeof *nvml);
    nvml->library = library;
    load_functions(nvml);
    if (nvml->init && nvml->init() == 0)
        return nvml;
    dlclose(library);
    free(nvml);
    return NULL;
}

void nvml_close(struct nvml *nvml)
{
    if (!nvml)
        return;
    if (nvml->shutdown)
        nvml->shutdown();
    dlclose(nvml->library);
    free(nvml);
}

int nvml_count(const struct nvml *nvml)
{
    unsigned count;
    return nvml && CALL(nvml, count, &count) ? (int)count : 0;
}

static struct nvml_gpu *find_by_index(const struct nvml *nvml, int index)
{
    struct nvml_gpu *gpu;
    return CALL(nvml, by_index, (unsigned)index, &gpu) ? gpu : NULL;
}

struct nvml_gpu *nvml_find(const struct nvml *nvml, const char *label)
{
    int index;
    if (!nvml)
        return NULL;
    if (text_to_int(label, 0, INT_MAX, &index))
        return find_by_index(nvml, index);
    struct nvml_gpu *gpu;
    if (text_starts(label, "MIG-"))
        return CALL(nvml, by_uuid, label, &gpu) && CALL(nvml, parent, gpu, &gpu) ? gpu : NULL;
    for (index = 0; index < nvml_count(nvml); index++) {
        gpu = find_by_index(nvml, index);
        if (gpu && text_starts(nvml_identify(nvml, gpu).uuid, label))
            return gpu;
    }
    return NULL;
}

struct gpu_identity nvml_identify(const struct nvml *nvml, struct nvml_gpu *gpu)
{
    struct gpu_identity identity = {0};
    struct pci_info pci;
    (void)CALL(nvml, index, gpu, &identity.index);
    (void)CALL(nvml, uuid, gpu, identity.uuid, sizeof identity.uuid);
    (void)CALL(nvml, name, gpu, identity.name, sizeof identity.name);
    (void)CALL(nvml, driver, identity.driver, sizeof identity.driver);
    if (CALL(nvml, pci, gpu, &pci))
        snprintf(identity.pci_address, sizeof identity.pci_address, "%04x:%02x:%02x.0", pci.domain,
                 pci.bus, pci.device);
    return identity;
}

bool nvml_sample(const struct nvml *nvml, struct nvml_gpu *gpu, struct gpu_usage *usage)
{
    struct memory_info memory;
    struct utilization rates = {0};
    if (!CALL(nvml, memory, gpu, &memory))
        return false;
    (void)CALL(nvml, utilization, gpu, &rates); /* a GPU that is split with MIG has none */
    *usage =
        (struct gpu_usage){rates.gpu, memory.total >> 20, memory.used >> 20, memory.free >> 20};
    return true;
}
