#include "observe/gpu_health.h"

#include "base/clock.h"

#include <stdio.h>
#include <stdlib.h>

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

/* What is known of one GPU of the set. */
struct gpu_check_state {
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
    struct gpu_set set;
    struct gpu_check_state *states;
    bool assumes_gpu_job;            /* although no worker has been seen on a GPU */
    char warning[MAX_WARNING_BYTES]; /* that has not been taken yet, if `has_warning` */
    bool has_warning;
};

struct gpu_health *gpu_health_open(const struct gpu_request *request)
{
    struct nvml *nvml = nvml_open();
    if (!nvml)
        return NULL;
    struct gpu_health *health = xcalloc(1, sizeof *health);
    struct gpu_set *set = &health->set;
    health->nvml = nvml;
    health->assumes_gpu_job = request->precedes_workers;
    gpu_set_open(set, nvml, request);
    if (set->count == 0) {
        gpu_health_close(health);
        return NULL;
    }
    health->states = arena_alloc(&health->arena, (size_t)set->count, sizeof *health->states);
    for (int i = 0; i < set->count; i++) {
        /* The count is the whole GPU's, and the Xids of other jobs' instances may be withheld. */
        health->states[i].contains_errors = set->gpus[i].uses_mig;
        if (set->gpus[i].handle)
            nvml_listen_for_xids(nvml, set->gpus[i].handle);
    }
    return health;
}

void gpu_health_close(struct gpu_health *health)
{
    if (!health)
        return;
    gpu_set_close(&health->set);
    nvml_close(health->nvml);
    arena_free(&health->arena);
    free(health);
}

static void set_warning(struct gpu_health *health, const struct gpu *gpu, const char *what,
                        const char *outcome)
{
    snprintf(health->warning, sizeof health->warning, "GPU %s %s; %s", gpu->name, what, outcome);
    health->has_warning = true;
}

static void handle_xid(struct gpu_health *health, int index, const struct gpu_xid *xid)
{
    const struct gpu *gpu = &health->set.gpus[index];
    struct gpu_check_state *state = &health->states[index];
    state->contains_errors |= xid->number == XID_CONTAINED_ERROR;
    if (state->fault || !gpu_shares_instance(gpu, xid->instance))
        return;
    if (xid->number == XID_CONTAINED_ERROR && gpu_set_uses(&health->set, gpu))
        set_warning(health, gpu, "had a memory error that was contained (Xid 94)",
                    "it stays in use");
    for (size_t i = 0; i < COUNT_OF(fatal_xids); i++)
        if (fatal_xids[i].xid == xid->number)
            state->fault =
                arena_printf(&health->arena, "%s (Xid %llu)", fatal_xids[i].meaning, xid->number);
}

static bool receive_xid(struct gpu_health *health, millis timeout)
{
    struct gpu_xid xid;
    if (!nvml_next_xid(health->nvml, (unsigned)timeout, &xid))
        return false;
    for (int i = 0; i < health->set.count; i++)
        if (health->set.gpus[i].handle == xid.gpu)
            handle_xid(health, i, &xid);
    return true;
}

/* A contained error is counted like any other, and only its Xid tells them apart. */
static void classify_new_errors(struct gpu_health *health, struct gpu_check_state *state)
{
    millis deadline = clock_now() + XID_DELAY;
    for (millis left = XID_DELAY; left > 0 && !state->contains_errors && !state->fault;
         left = deadline - clock_now())
        if (!receive_xid(health, left))
            break;
    if (!state->contains_errors && !state->fault)
        state->fault = "had an uncorrected memory error";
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

static void check_gpu(struct gpu_health *health, struct gpu *gpu, struct gpu_check_state *state)
{
    struct gpu_condition condition = {.is_lost = true};
    if (gpu->handle)
        condition = nvml_query_condition(health->nvml, gpu->handle);
    state->fault = fault_in(&condition);
    state->fault_is_old = state->fault && !state->is_checked;
    state->is_checked = true;
    /* A user who knows of a broken GPU keeps away from it. */
    if (state->fault_is_old && gpu->guess == GPU_POSSIBLE)
        gpu->guess = GPU_UNUSED;
    if (!condition.counts_errors)
        return;
    if (state->has_error_count && condition.uncorrected_errors > state->errors)
        classify_new_errors(health, state);
    state->has_error_count = true;
    state->errors = condition.uncorrected_errors;
}

/* If no worker has been seen on this GPU, the job may not need it. Workers that do need it will
 * fail, so the fault can wait for the check before the restart. If by then no worker has been seen
 * on any GPU, the job may train on CPUs, and a fault from before the job is only a warning. */
static bool fault_counts(struct gpu_health *health, const struct gpu *gpu,
                         const struct gpu_check_state *state, bool before_start)
{
    if (gpu->has_had_worker || gpu->processes < 0)
        return true;
    if (!state->fault_is_old)
        return before_start || gpu->processes > 0;
    if (!before_start || health->assumes_gpu_job || health->set.has_seen_worker)
        return before_start;
    set_warning(health, gpu, state->fault, "no worker has been seen on a GPU, so the node stays");
    return false;
}

void gpu_health_assume_gpu_job(struct gpu_health *health)
{
    health->assumes_gpu_job = true;
}

const char *gpu_health_find_fault(struct gpu_health *health, bool before_start)
{
    gpu_set_update(&health->set);
    for (int i = 0; i < MAX_XIDS_PER_CHECK; i++)
        if (!receive_xid(health, 0))
            break;
    for (int i = 0; i < health->set.count; i++) {
        struct gpu *gpu = &health->set.gpus[i];
        struct gpu_check_state *state = &health->states[i];
        if (!state->fault && gpu_set_uses(&health->set, gpu))
            check_gpu(health, gpu, state);
        if (state->fault && gpu_set_uses(&health->set, gpu) &&
            fault_counts(health, gpu, state, before_start))
            return arena_printf(&health->arena, "GPU %s %s", gpu->name, state->fault);
    }
    return NULL;
}

const char *gpu_health_take_warning(struct gpu_health *health)
{
    const char *warning = health->has_warning ? health->warning : NULL;
    health->has_warning = false;
    return warning;
}

bool gpu_health_is_querying_unused(const struct gpu_health *health)
{
    return health->set.is_querying_unused;
}

struct gpu_sample *gpu_health_sample(const struct gpu_health *health, int *count)
{
    const struct gpu_set *set = &health->set;
    struct gpu_sample *samples = xcalloc((size_t)set->count, sizeof *samples);
    *count = 0;
    for (const struct gpu *gpu = set->gpus; gpu < set->gpus + set->count; gpu++) {
        struct gpu_usage usage;
        if (!gpu->handle || !gpu_set_uses(set, gpu) ||
            !nvml_sample(health->nvml, gpu->handle, &usage))
            continue;
        samples[(*count)++] =
            (struct gpu_sample){.index = (int)gpu->identity.index,
                                .uuid = gpu->identity.uuid,
                                .name = gpu->identity.name,
                                .busy_percent = (int)usage.busy_percent,
                                .memory_used_bytes = (int64_t)(usage.used_mib << 20),
                                .memory_total_bytes = (int64_t)(usage.total_mib << 20)};
    }
    return samples;
}
