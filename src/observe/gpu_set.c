#include "observe/gpu_set.h"

#include "base/text.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>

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

static void add_gpu(struct gpu_set *set, const char *label, enum gpu_guess guess)
{
    struct nvml_gpu *handle = nvml_find(set->nvml, label);
    if (!handle && !nvml_is_lost(set->nvml, label))
        return;
    struct gpu *gpu = set->gpus, *end = set->gpus + set->count;
    while (gpu < end && (handle ? gpu->handle != handle : !text_equal(gpu->name, label)))
        gpu++;
    if (gpu == end) {
        set->count++;
        *gpu = (struct gpu){.handle = handle, .processes = -1};
        if (handle) {
            gpu->identity = nvml_identify(set->nvml, handle);
            gpu->uses_mig = nvml_uses_mig(set->nvml, handle);
        }
        gpu->name = handle ? arena_printf(&set->arena, "%u", gpu->identity.index)
                           : arena_strdup(&set->arena, label);
    }
    if (guess > gpu->guess)
        gpu->guess = guess;
    if (guess != GPU_UNUSED)
        gpu->instances |= bit_of(nvml_find_instance(set->nvml, label));
}

void gpu_set_open(struct gpu_set *set, const struct nvml *nvml, const struct gpu_request *request)
{
    *set = (struct gpu_set){.nvml = nvml, .is_worker = request->is_worker};
    struct strlist all = {0};
    for (int i = 0, count = nvml_count(nvml); i < count; i++)
        strlist_add(&set->arena, &all, arena_printf(&set->arena, "%d", i));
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
    set->gpus =
        arena_alloc(&set->arena, (size_t)(visible.count + assigned.count) + 1, sizeof *set->gpus);
    for (int i = 0; i < visible.count; i++)
        add_gpu(set, visible.items[i], others);
    for (int i = 0; i < assigned.count; i++)
        add_gpu(set, assigned.items[i], GPU_ASSIGNED);
}

void gpu_set_close(struct gpu_set *set)
{
    arena_free(&set->arena);
}

struct gpu_process_scan {
    struct gpu_set *set;
    struct gpu *gpu;
};

static void on_process(void *context, pid_t pid, unsigned instance)
{
    struct gpu_set *set = ((struct gpu_process_scan *)context)->set;
    struct gpu *gpu = ((struct gpu_process_scan *)context)->gpu;
    gpu->processes++;
    if (!set->is_worker(pid))
        return;
    gpu->has_had_worker = set->has_seen_worker = true;
    gpu->instances |= bit_of(instance);
    set->has_seen_unassigned |= gpu->guess != GPU_ASSIGNED;
}

void gpu_set_update(struct gpu_set *set)
{
    for (struct gpu *gpu = set->gpus; gpu < set->gpus + set->count; gpu++) {
        struct gpu_process_scan scan = {.set = set, .gpu = gpu};
        gpu->processes = 0;
        set->is_querying_unused = !gpu_set_uses(set, gpu);
        if (!gpu->handle || !nvml_list_processes(set->nvml, gpu->handle, on_process, &scan))
            gpu->processes = -1;
        set->is_querying_unused = false;
    }
}

bool gpu_set_uses(const struct gpu_set *set, const struct gpu *gpu)
{
    if (gpu->has_had_worker)
        return true;
    if (gpu->guess == GPU_ASSIGNED)
        return !set->has_seen_unassigned;
    return gpu->guess == GPU_POSSIBLE && !set->has_seen_worker;
}

bool gpu_shares_instance(const struct gpu *gpu, unsigned instance)
{
    return instance == NVML_WHOLE_GPU || !gpu->instances || (gpu->instances & bit_of(instance));
}
