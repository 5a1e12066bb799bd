#include "job/nvml.h"

#include "base/text.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* These follow the library's binary interface. Each function returns 0 for success. */
struct nvml_pci_info {
    char legacy_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char id[32];
};

struct nvml_memory {
    unsigned long long total, free, used;
};

struct nvml_utilization {
    unsigned gpu, memory;
};

struct nvml_event {
    struct nvml_gpu *gpu;
    unsigned long long type, data;
    unsigned gpu_instance, compute_instance;
};

struct nvml_process_info {
    unsigned pid;
    unsigned long long memory;
    unsigned gpu_instance, compute_instance;
};

struct nvml_field_value {
    unsigned id, scope;
    long long timestamp, latency;
    int type, result;
    union {
        unsigned number;
        unsigned long long widest;
    };
};

enum {
    RESULT_NO_PERMISSION = 4,
    RESULT_NOT_FOUND = 6,
    RESULT_GPU_IS_LOST = 15,
    RESULT_RESET_REQUIRED = 16,
    RESULT_UNKNOWN = 999,
    ERRORS_UNCORRECTED = 1,
    COUNTER_VOLATILE = 0,
    EVENT_XID = 8,
    FIELD_RECOVERY_ACTION = 230,
    ACTION_RESET_GPU = 1,
    ACTION_REBOOT_NODE = 2,
    ACTION_RESET_BUS = 6,
    ACTION_REBOOT_SYSTEM = 7,
    MIG_ENABLED = 1,
    MAX_PROCESSES = 512, /* on one GPU, where each context takes hundreds of MB */
};

/* Our name for each function, its symbol and its parameters. */
#define NVML_FUNCTIONS(X)                                                                         \
    X(init, "nvmlInit_v2", void)                                                                  \
    X(shutdown, "nvmlShutdown", void)                                                             \
    X(count, "nvmlDeviceGetCount_v2", unsigned *count)                                            \
    X(driver, "nvmlSystemGetDriverVersion", char *text, unsigned size)                            \
    X(by_index, "nvmlDeviceGetHandleByIndex_v2", unsigned index, struct nvml_gpu **gpu)           \
    X(by_uuid, "nvmlDeviceGetHandleByUUID", const char *uuid, struct nvml_gpu **gpu)              \
    X(parent, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", struct nvml_gpu *mig,               \
      struct nvml_gpu **gpu)                                                                      \
    X(mig_mode, "nvmlDeviceGetMigMode", struct nvml_gpu *, unsigned *current, unsigned *pending)  \
    X(max_migs, "nvmlDeviceGetMaxMigDeviceCount", struct nvml_gpu *, unsigned *count)             \
    X(mig_by_index, "nvmlDeviceGetMigDeviceHandleByIndex", struct nvml_gpu *, unsigned index,     \
      struct nvml_gpu **mig)                                                                      \
    X(instance, "nvmlDeviceGetGpuInstanceId", struct nvml_gpu *mig, unsigned *number)             \
    X(processes, "nvmlDeviceGetComputeRunningProcesses_v3", struct nvml_gpu *, unsigned *count,   \
      struct nvml_process_info *processes)                                                        \
    X(index, "nvmlDeviceGetIndex", struct nvml_gpu *, unsigned *index)                            \
    X(uuid, "nvmlDeviceGetUUID", struct nvml_gpu *, char *text, unsigned size)                    \
    X(name, "nvmlDeviceGetName", struct nvml_gpu *, char *text, unsigned size)                    \
    X(pci, "nvmlDeviceGetPciInfo_v3", struct nvml_gpu *, struct nvml_pci_info *info)              \
    X(memory, "nvmlDeviceGetMemoryInfo", struct nvml_gpu *, struct nvml_memory *info)             \
    X(utilization, "nvmlDeviceGetUtilizationRates", struct nvml_gpu *,                            \
      struct nvml_utilization *rates)                                                             \
    X(errors, "nvmlDeviceGetTotalEccErrors", struct nvml_gpu *, int type, int counter,            \
      unsigned long long *count)                                                                  \
    X(remapped_rows, "nvmlDeviceGetRemappedRows", struct nvml_gpu *, unsigned *corrected,         \
      unsigned *uncorrected, unsigned *is_pending, unsigned *has_failed)                          \
    X(fields, "nvmlDeviceGetFieldValues", struct nvml_gpu *, int count,                           \
      struct nvml_field_value *fields)                                                            \
    X(new_events, "nvmlEventSetCreate", struct nvml_event_set **events)                           \
    X(listen, "nvmlDeviceRegisterEvents", struct nvml_gpu *, unsigned long long types,            \
      struct nvml_event_set *events)                                                              \
    X(next_event, "nvmlEventSetWait_v2", struct nvml_event_set *events, struct nvml_event *event, \
      unsigned timeout)                                                                           \
    X(free_events, "nvmlEventSetFree", struct nvml_event_set *events)

#define DECLARE(name, symbol, ...) int (*name)(__VA_ARGS__);
#define LOAD(name, symbol, ...) load(nvml, &nvml->name, symbol);

struct nvml {
    void *library;
    struct nvml_event_set *events; /* or NULL */
    NVML_FUNCTIONS(DECLARE)
};

/* An older driver may lack a function, which then counts as a failed call. */
#define RESULT(nvml, function, ...) ((nvml)->function ? (nvml)->function(__VA_ARGS__) : -1)
#define CALL(nvml, function, ...) (RESULT(nvml, function, __VA_ARGS__) == 0)

static void load(const struct nvml *nvml, void *function_pointer, const char *symbol)
{
    void *address = dlsym(nvml->library, symbol);
    memcpy(function_pointer, &address, sizeof address);
}

struct nvml *nvml_open(void)
{
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
    if (!library)
        return NULL;
    struct nvml *nvml = xcalloc(1, sizeof *nvml);
    nvml->library = library;
    NVML_FUNCTIONS(LOAD)
    if (!nvml->processes)
        load(nvml, &nvml->processes, "nvmlDeviceGetComputeRunningProcesses_v2");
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
    if (nvml->events)
        (void)CALL(nvml, free_events, nvml->events);
    if (nvml->shutdown)
        nvml->shutdown();
    dlclose(nvml->library);
    free(nvml);
}

static unsigned count_all(const struct nvml *nvml)
{
    unsigned count;
    return nvml && CALL(nvml, count, &count) ? count : 0;
}

/* NVML numbers the GPUs that this user may not open too, and CUDA skips them. */
static int open_gpu(const struct nvml *nvml, int position, struct nvml_gpu **gpu)
{
    for (unsigned index = 0, count = count_all(nvml); index < count; index++) {
        int result = RESULT(nvml, by_index, index, gpu);
        if (result != RESULT_NO_PERMISSION && position-- == 0)
            return result;
    }
    return RESULT_NOT_FOUND;
}

int nvml_count(const struct nvml *nvml)
{
    int permitted = 0;
    struct nvml_gpu *gpu;
    for (unsigned index = 0, count = count_all(nvml); index < count; index++)
        permitted += RESULT(nvml, by_index, index, &gpu) != RESULT_NO_PERMISSION;
    return permitted;
}

static struct nvml_gpu *find_by_uuid(const struct nvml *nvml, const char *start, size_t length)
{
    struct nvml_gpu *gpu;
    for (unsigned index = 0, count = count_all(nvml); index < count; index++)
        if (CALL(nvml, by_index, index, &gpu) &&
            strncmp(nvml_identify(nvml, gpu).uuid, start, length) == 0)
            return gpu;
    return NULL;
}

struct nvml_gpu *nvml_find(const struct nvml *nvml, const char *label)
{
    int position;
    struct nvml_gpu *gpu;
    if (!nvml)
        return NULL;
    if (text_to_int(label, 0, INT_MAX, &position))
        return open_gpu(nvml, position, &gpu) == 0 ? gpu : NULL;
    /* The older form, MIG-GPU-<uuid>/<instance>/<instance>, has its parent in its name. */
    label += text_starts(label, "MIG-GPU-") ? strlen("MIG-") : 0;
    if (!text_starts(label, "MIG-"))
        return find_by_uuid(nvml, label, strcspn(label, "/"));
    if (!CALL(nvml, by_uuid, label, &gpu) || !CALL(nvml, parent, gpu, &gpu))
        return NULL;
    return gpu;
}

unsigned nvml_find_instance(const struct nvml *nvml, const char *label)
{
    struct nvml_gpu *mig;
    unsigned number;
    const char *slash = strchr(label, '/');
    if (!text_starts(label, "MIG-"))
        return NVML_WHOLE_GPU;
    if (slash)
        return (unsigned)strtoul(slash + 1, NULL, 10);
    if (!CALL(nvml, by_uuid, label, &mig) || !CALL(nvml, instance, mig, &number))
        return NVML_WHOLE_GPU;
    return number;
}

bool nvml_uses_mig(const struct nvml *nvml, struct nvml_gpu *gpu)
{
    unsigned current, pending;
    return CALL(nvml, mig_mode, gpu, &current, &pending) && current == MIG_ENABLED;
}

static bool list_processes_of(const struct nvml *nvml, struct nvml_gpu *device,
                              gpu_process_visitor *visit, void *context)
{
    struct nvml_process_info processes[MAX_PROCESSES];
    unsigned count = MAX_PROCESSES;
    if (!CALL(nvml, processes, device, &count, processes))
        return false;
    for (unsigned i = 0; i < count && i < MAX_PROCESSES; i++)
        visit(context, (pid_t)processes[i].pid, processes[i].gpu_instance);
    return true;
}

bool nvml_list_processes(const struct nvml *nvml, struct nvml_gpu *gpu, gpu_process_visitor *visit,
                         void *context)
{
    unsigned count;
    if (!nvml_uses_mig(nvml, gpu) || !CALL(nvml, max_migs, gpu, &count))
        return list_processes_of(nvml, gpu, visit, context);
    /* Only a privileged user may query the parent. */
    bool is_listed = false;
    struct nvml_gpu *mig;
    for (unsigned index = 0; index < count; index++)
        if (CALL(nvml, mig_by_index, gpu, index, &mig))
            is_listed |= list_processes_of(nvml, mig, visit, context);
    return is_listed;
}

struct gpu_identity nvml_identify(const struct nvml *nvml, struct nvml_gpu *gpu)
{
    struct gpu_identity identity = {0};
    struct nvml_pci_info pci;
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
    struct nvml_memory memory;
    struct nvml_utilization rates = {0};
    if (!CALL(nvml, memory, gpu, &memory))
        return false;
    (void)CALL(nvml, utilization, gpu, &rates); /* a GPU that is split with MIG has none */
    *usage = (struct gpu_usage){.busy_percent = rates.gpu,
                                .total_mib = memory.total >> 20,
                                .used_mib = memory.used >> 20,
                                .free_mib = memory.free >> 20};
    return true;
}

/* Drivers often have only "unknown error" for a GPU that has fallen off the bus. */
static bool is_lost_at(const struct nvml *nvml, int position)
{
    struct nvml_gpu *gpu;
    int result = open_gpu(nvml, position, &gpu);
    return result == RESULT_GPU_IS_LOST || result == RESULT_UNKNOWN;
}

/* A lost GPU cannot report its UUID, so an unknown UUID is assumed to be a lost GPU's. */
bool nvml_is_lost(const struct nvml *nvml, const char *label)
{
    int position;
    if (text_to_int(label, 0, INT_MAX, &position))
        return is_lost_at(nvml, position);
    for (position = text_starts(label, "GPU-") ? nvml_count(nvml) : 0; position > 0; position--)
        if (is_lost_at(nvml, position - 1))
            return true;
    return false;
}

/* Any call may report a lost GPU. Returns whether it succeeded. */
static bool check_result(struct gpu_condition *condition, int result)
{
    condition->is_lost |= result == RESULT_GPU_IS_LOST;
    if (result == RESULT_RESET_REQUIRED)
        condition->recovery = GPU_NEEDS_RESET;
    return result == 0;
}

/* The other actions leave the GPU able to run work: they ask to drain it at some later time, to
 * stop peer-to-peer traffic, which a restart does, or to repair a service that spans nodes. */
static void set_recovery(struct gpu_condition *condition, unsigned action)
{
    if (action == ACTION_RESET_GPU)
        condition->recovery = GPU_NEEDS_RESET;
    else if (action == ACTION_RESET_BUS)
        condition->recovery = GPU_NEEDS_BUS_RESET;
    else if (action == ACTION_REBOOT_NODE || action == ACTION_REBOOT_SYSTEM)
        condition->recovery = GPU_NEEDS_REBOOT;
}

struct gpu_condition nvml_query_condition(const struct nvml *nvml, struct nvml_gpu *gpu)
{
    struct gpu_condition found = {0};
    struct nvml_memory memory;
    struct nvml_field_value action = {.id = FIELD_RECOVERY_ACTION};
    unsigned corrected, uncorrected, is_pending, has_failed = 0;
    check_result(&found, RESULT(nvml, memory, gpu, &memory));
    found.counts_errors = check_result(&found, RESULT(nvml, errors, gpu, ERRORS_UNCORRECTED,
                                                      COUNTER_VOLATILE, &found.uncorrected_errors));
    if (check_result(&found, RESULT(nvml, remapped_rows, gpu, &corrected, &uncorrected, &is_pending,
                                    &has_failed)))
        found.remapping_failed = has_failed;
    if (!check_result(&found, RESULT(nvml, fields, gpu, 1, &action)))
        return found;
    if (check_result(&found, action.result))
        set_recovery(&found, action.number);
    return found;
}

void nvml_listen_for_xids(struct nvml *nvml, struct nvml_gpu *gpu)
{
    if (nvml->events || CALL(nvml, new_events, &nvml->events))
        (void)CALL(nvml, listen, gpu, EVENT_XID, nvml->events);
    else
        nvml->events = NULL;
}

bool nvml_next_xid(const struct nvml *nvml, unsigned timeout, struct gpu_xid *xid)
{
    struct nvml_event event;
    if (!nvml->events || !CALL(nvml, next_event, nvml->events, &event, timeout))
        return false;
    *xid = (struct gpu_xid){.gpu = event.gpu, .number = event.data, .instance = event.gpu_instance};
    return true;
}
