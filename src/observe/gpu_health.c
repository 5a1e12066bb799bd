#include "observe/gpu_health.h"

#include "base/clock.h"
#include "base/text.h"
#include "job/nvml.h"

#include <ctype.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* A faulty program can cause Xids without end. */
    MAX_XIDS_PER_CHECK = 1024,
    XID_CONTAINED_ERROR = 94,
    /* How long after the count of memory errors has risen the Xid that explains it may come. */
    XID_DELAY = 2000,
    MAX_WARNING_BYTES = 256,
};

/* Those whose immediate action in NVIDIA's Xid catalogue is a reset of the GPU or a restart of the
 * machine. For 144 to 149 that depends on details which NVML's events lack, so they are left to the
 * driver's recovery action, as is 154, which only says that this has changed. */
static const struct {
    unsigned long long xid;
    const char *meaning;
} fatal_xids[] = {
    {46, "has stopped processing"},
    {48, "had a double-bit memory error"},
    {62, "has a halted microcontroller"},
    {64, "could not retire or remap bad memory"},
    {74, "had an NVLink error"},
    {79, "has fallen off the bus"},
    {95, "had a memory error that was not contained"},
    {109, "timed out in a context switch"},
    {110, "had a security fault"},
    {119, "has a system processor that does not answer"},
    {120, "had an error in its system processor"},
    {136, "could not train a link"},
    {140, "had a memory error from which it did not recover"},
    {143, "could not be initialised"},
    {150, "had an NVLink error"},
    {151, "could not rotate its keys"},
    {155, "had an NVLink error"},
    {156, "has retired a faulty part"},
    {158, "had a fatal time-out"},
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
    uint64_t instances; /* a bit for each MIG instance of the job's; none if they are not known */
    bool has_had_worker;
    int processes; /* of any user, at the last update; -1 if the driver did not list them */

    const char *fault;
    bool is_checked;
    bool fault_is_old; /* it was there at the first check */
    /* Such a GPU raises an Xid for each error that it cannot contain, so its count is ignored. */
    bool contains_errors;
    bool has_error_count;
    unsigned long long errors; /* uncorrected ones; those from before the job do not count */
};

struct gpu_health {
    struct arena arena;
    struct nvml *nvml;
    bool (*is_worker)(pid_t pid);
    struct gpu *gpus; /* all that the workers could use */
    int count;
    bool has_seen_worker, has_seen_unassigned;
    bool assumes_gpu_job; /* although no worker has been seen on a GPU */
    atomic_bool is_querying_unused;
    struct gpu *scanned;             /* whose processes are being listed */
    char warning[MAX_WARNING_BYTES]; /* of the latest check, or empty */
};

/* ---- Which GPUs the workers use ---- */

static uint64_t bit_of(unsigned instance)
{
    return instance < sizeof(uint64_t) * CHAR_BIT ? (uint64_t)1 << instance : 0;
}

/* NVML numbers GPUs by their bus. CUDA puts the fastest model first unless it is told otherwise,
 * and where MIG is on it numbers instances. */
static bool indices_agree(const struct nvml *nvml, bool is_in_bus_order)
{
    struct arena arena = {0};
    const char *model = NULL;
    bool agree = true;
    for (int i = 0, count = nvml_count(nvml); agree && count > 1 && i < count; i++) {
        struct nvml_gpu *handle = nvml_find(nvml, arena_printf(&arena, "%d", i));
        if (!handle)
            continue;
        struct gpu_identity identity = nvml_identify(nvml, handle);
        model = model ? model : arena_strdup(&arena, identity.name);
        agree =
            !nvml_uses_mig(nvml, handle) && (is_in_bus_order || strcmp(model, identity.name) == 0);
    }
    arena_free(&arena);
    return agree;
}

static bool has_index(const struct strlist *labels)
{
    for (int i = 0; i < labels->count; i++)
        if (isdigit((unsigned char)*labels->items[i]))
            return true;
    return false;
}

static void add_gpu(struct gpu_health *health, const char *label, enum gpu_guess guess)
{
    struct nvml_gpu *handle = nvml_find(health->nvml, label);
    if (!handle && !nvml_is_lost(health->nvml, label))
        return;
    struct gpu *gpu = health->gpus, *end = health->gpus + health->count;
    while (gpu < end && (handle ? gpu->handle != handle : !text_equal(gpu->name, label)))
        gpu++;
    if (gpu == end) {
        health->count++;
        *gpu = (struct gpu){.handle = handle, .processes = -1};
        if (handle) {
            gpu->identity = nvml_identify(health->nvml, handle);
            /* The count is the whole GPU's, and other instances' Xids may be withheld. */
            gpu->contains_errors = nvml_uses_mig(health->nvml, handle);
        }
        gpu->name = handle ? arena_printf(&health->arena, "%u", gpu->identity.index)
                           : arena_strdup(&health->arena, label);
    }
    if (guess > gpu->guess)
        gpu->guess = guess;
    if (guess != GPU_UNUSED)
        gpu->instances |= bit_of(nvml_find_instance(health->nvml, label));
}

static void find_gpus(struct gpu_health *health, const struct gpu_request *request)
{
    const struct nvml *nvml = health->nvml;
    struct strlist all = {0};
    for (int i = 0, count = nvml_count(nvml); i < count; i++)
        strlist_add(&health->arena, &all, arena_printf(&health->arena, "%d", i));
    struct strlist visible = request->visible.count ? request->visible : all;
    struct strlist assigned = request->assigned;
    enum gpu_guess others = request->may_use_all ? GPU_POSSIBLE : GPU_UNUSED;
    /* If the workers have every GPU, their order does not matter. */
    if (has_index(&assigned) && assigned.count < all.count &&
        !indices_agree(nvml, request->is_in_bus_order)) {
        visible = all;
        assigned.count = 0;
        others = GPU_POSSIBLE;
    }
    health->gpus = arena_alloc(&health->arena, (size_t)(visible.count + assigned.count) + 1,
                               sizeof *health->gpus);
    for (int i = 0; i < visible.count; i++)
        add_gpu(health, visible.items[i], others);
    for (int i = 0; i < assigned.count; i++)
        add_gpu(health, assigned.items[i], GPU_ASSIGNED);
}

static bool is_used(const struct gpu_health *health, const struct gpu *gpu)
{
    if (gpu->has_had_worker)
        return true;
    if (gpu->guess == GPU_ASSIGNED)
        return !health->has_seen_unassigned;
    return gpu->guess == GPU_POSSIBLE && !health->has_seen_worker;
}

static void on_process(void *context, pid_t pid, unsigned instance)
{
    struct gpu_health *health = context;
    struct gpu *gpu = health->scanned;
    gpu->processes++;
    if (!health->is_worker(pid))
        return;
    gpu->has_had_worker = health->has_seen_worker = true;
    gpu->instances |= bit_of(instance);
    health->has_seen_unassigned |= gpu->guess != GPU_ASSIGNED;
}

static void list_processes(struct gpu_health *health, struct gpu *gpu)
{
    health->scanned = gpu;
    gpu->processes = 0;
    health->is_querying_unused = !is_used(health, gpu);
    if (!gpu->handle || !nvml_list_processes(health->nvml, gpu->handle, on_process, health))
        gpu->processes = -1;
    health->is_querying_unused = false;
}

/* ---- Checking them ---- */

struct gpu_health *gpu_health_open(const struct gpu_request *request)
{
    struct nvml *nvml = nvml_open();
    if (!nvml)
        return NULL;
    struct gpu_health *health = xcalloc(1, sizeof *health);
    health->nvml = nvml;
    health->is_worker = request->is_worker;
    health->assumes_gpu_job = request->precedes_workers;
    find_gpus(health, request);
    if (health->count == 0) {
        gpu_health_close(health);
        return NULL;
    }
    for (struct gpu *gpu = health->gpus; gpu < health->gpus + health->count; gpu++)
        if (gpu->handle)
            nvml_listen_for_xids(nvml, gpu->handle);
    return health;
}

void gpu_health_close(struct gpu_health *health)
{
    if (!health)
        return;
    nvml_close(health->nvml);
    arena_free(&health->arena);
    free(health);
}

static void set_warning(struct gpu_health *health, const struct gpu *gpu, const char *what,
                        const char *outcome)
{
    snprintf(health->warning, sizeof health->warning, "GPU %s %s; %s", gpu->name, what, outcome);
}

static void handle_xid(struct gpu_health *health, struct gpu *gpu, const struct gpu_xid *xid)
{
    bool is_other_jobs = xid->instance != NVML_WHOLE_GPU && gpu->instances &&
                         !(gpu->instances & bit_of(xid->instance));
    gpu->contains_errors |= xid->number == XID_CONTAINED_ERROR;
    if (gpu->fault || is_other_jobs)
        return;
    if (xid->number == XID_CONTAINED_ERROR && is_used(health, gpu))
        set_warning(health, gpu, "had a memory error that was contained (Xid 94)",
                    "it stays in use");
    for (size_t i = 0; i < COUNT_OF(fatal_xids); i++)
        if (fatal_xids[i].xid == xid->number)
            gpu->fault =
                arena_printf(&health->arena, "%s (Xid %llu)", fatal_xids[i].meaning, xid->number);
}

static bool receive_xid(struct gpu_health *health, millis timeout)
{
    struct gpu_xid xid;
    if (!nvml_next_xid(health->nvml, (unsigned)timeout, &xid))
        return false;
    for (int i = 0; i < health->count; i++)
        if (health->gpus[i].handle == xid.gpu)
            handle_xid(health, &health->gpus[i], &xid);
    return true;
}

/* A contained error is counted like any other, and only its Xid tells them apart. */
static void classify_new_errors(struct gpu_health *health, struct gpu *gpu)
{
    millis deadline = clock_now() + XID_DELAY;
    for (millis left = XID_DELAY; left > 0 && !gpu->contains_errors && !gpu->fault;
         left = deadline - clock_now())
        if (!receive_xid(health, left))
            break;
    if (!gpu->contains_errors && !gpu->fault)
        gpu->fault = "had an uncorrected memory error";
}

static const char *fault_in(const struct gpu_condition *condition)
{
    static const char *const recoveries[] = {
        [GPU_NEEDS_RESET] = "needs a reset",
        [GPU_NEEDS_BUS_RESET] = "needs a reset of its bus",
        [GPU_NEEDS_REBOOT] = "needs a reboot of its node",
    };
    if (condition->is_lost)
        return "is lost to its driver";
    if (condition->recovery != GPU_NEEDS_NOTHING)
        return recoveries[condition->recovery];
    return condition->remapping_failed ? "could not remap a bad row of its memory" : NULL;
}

static void check_gpu(struct gpu_health *health, struct gpu *gpu)
{
    struct gpu_condition condition = {.is_lost = true};
    if (gpu->handle)
        condition = nvml_query_condition(health->nvml, gpu->handle);
    gpu->fault = fault_in(&condition);
    gpu->fault_is_old = gpu->fault && !gpu->is_checked;
    gpu->is_checked = true;
    /* A user who knows of a broken GPU keeps away from it. */
    if (gpu->fault_is_old && gpu->guess == GPU_POSSIBLE)
        gpu->guess = GPU_UNUSED;
    if (!condition.counts_errors)
        return;
    if (gpu->has_error_count && condition.uncorrected_errors > gpu->errors)
        classify_new_errors(health, gpu);
    gpu->has_error_count = true;
    gpu->errors = condition.uncorrected_errors;
}

/* If no worker has been seen on this GPU, the job may not need it. Workers that do need it will
 * fail, so the fault can wait for the check before the restart. If by then no worker has been seen
 * on any GPU, the job may train on CPUs, and a fault from before the job is only a warning. */
static bool fault_counts(struct gpu_health *health, const struct gpu *gpu, bool before_start)
{
    if (gpu->has_had_worker || gpu->processes < 0)
        return true;
    if (!gpu->fault_is_old)
        return before_start || gpu->processes > 0;
    if (!before_start || health->assumes_gpu_job || health->has_seen_worker)
        return before_start;
    set_warning(health, gpu, gpu->fault, "no worker has been seen on a GPU, so the node stays");
    return false;
}

static const char *find_fault(struct gpu_health *health, bool before_start)
{
    for (int i = 0; i < health->count; i++)
        list_processes(health, &health->gpus[i]);
    for (int i = 0; i < MAX_XIDS_PER_CHECK; i++)
        if (!receive_xid(health, 0))
            break;
    for (struct gpu *gpu = health->gpus; gpu < health->gpus + health->count; gpu++) {
        if (!gpu->fault && is_used(health, gpu))
            check_gpu(health, gpu);
        if (gpu->fault && is_used(health, gpu) && fault_counts(health, gpu, before_start))
            return arena_printf(&health->arena, "GPU %s %s", gpu->name, gpu->fault);
    }
    return NULL;
}

struct gpu_check gpu_health_check(struct gpu_health *health, bool before_start, bool is_gpu_job)
{
    health->assumes_gpu_job |= is_gpu_job;
    *health->warning = '\0';
    struct gpu_check check = {.fault = find_fault(health, before_start)};
    check.warning = *health->warning ? health->warning : NULL;
    check.samples = xcalloc((size_t)health->count, sizeof *check.samples);
    for (int i = 0; !check.fault && i < health->count; i++) {
        const struct gpu *gpu = &health->gpus[i];
        struct gpu_usage usage;
        if (!gpu->handle || !is_used(health, gpu) ||
            !nvml_sample(health->nvml, gpu->handle, &usage))
            continue;
        check.samples[check.sample_count++] =
            (struct gpu_sample){.index = (int)gpu->identity.index,
                                .uuid = gpu->identity.uuid,
                                .name = gpu->identity.name,
                                .busy_percent = (int)usage.busy_percent,
                                .memory_used_bytes = (int64_t)(usage.used_mib << 20),
                                .memory_total_bytes = (int64_t)(usage.total_mib << 20)};
    }
    return check;
}

bool gpu_health_is_querying_unused(const struct gpu_health *health)
{
    return health->is_querying_unused;
}
