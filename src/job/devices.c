#include "job/devices.h"

#include "base/text.h"
#include "job/nvml.h"

#include <ctype.h>

struct strlist devices_parse_list(struct arena *arena, const char *list)
{
    struct strlist entries = strlist_split(arena, list, ',');
    struct strlist labels = {0};
    for (int i = 0; i < entries.count && *entries.items[i] && *entries.items[i] != '-'; i++)
        strlist_add(arena, &labels, entries.items[i]);
    return labels;
}

static struct devices listed_in(struct arena *arena, const struct env *env, const char *type,
                                const char *variable)
{
    /* Slurm sets the first for a job with no GPU, and container runtimes use the others. */
    static const char *const no_devices[] = {"NoDevFiles", "none", "None", "void", NULL};
    struct devices devices = {.type = type, .variable = variable};
    const char *list = env_get(env, variable);
    devices.listed = list && !text_equal(list, "all");
    if (devices.listed && !text_is_among(list, no_devices))
        devices.labels = devices_parse_list(arena, list);
    return devices;
}

struct devices devices_listed_gpus(struct arena *arena, const struct env *env)
{
    return listed_in(arena, env, "gpu", "CUDA_VISIBLE_DEVICES");
}

struct devices devices_find_gpus(struct arena *arena, const struct env *env)
{
    struct devices gpus = devices_listed_gpus(arena, env);
    if (gpus.listed)
        return gpus;
    struct nvml *nvml = nvml_open();
    for (int index = 0, count = nvml_count(nvml); index < count; index++)
        strlist_add(arena, &gpus.labels, arena_printf(arena, "%d", index));
    nvml_close(nvml);
    return gpus;
}

/* CUDA's list ends at the first GPU that is not there, and is empty if it names one twice. */
static int count_present(const struct strlist *labels)
{
    struct nvml *nvml = nvml_open();
    int count = 0;
    while (count < labels->count &&
           (!nvml || text_starts(labels->items[count], "MIG-") ||
            nvml_find(nvml, labels->items[count]) || nvml_is_lost(nvml, labels->items[count])))
        count++;
    nvml_close(nvml);
    for (int i = 0; i < count; i++)
        if (strlist_find(labels, labels->items[i]) < i)
            return 0;
    return count;
}

int devices_count_for_torch(struct arena *arena, const struct env *env)
{
    struct devices gpus = devices_find_gpus(arena, env);
    const char *amd = env_get_or(env, "HIP_VISIBLE_DEVICES", NULL) ? "HIP_VISIBLE_DEVICES"
                                                                   : "ROCR_VISIBLE_DEVICES";
    if (gpus.listed)
        return count_present(&gpus.labels);
    return gpus.labels.count ? gpus.labels.count : listed_in(arena, env, "gpu", amd).labels.count;
}

struct devices devices_find(struct arena *arena, const struct env *env)
{
    static const char *const xpu_variables[] = {"XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"};
    const char *custom = env_get_or(env, "PADDLE_XCCL_BACKEND", NULL);
    if (custom) {
        char *variable = arena_printf(arena, "%s_VISIBLE_DEVICES", custom);
        for (char *letter = variable; *letter; letter++)
            *letter = (char)toupper((unsigned char)*letter);
        struct devices devices = listed_in(arena, env, custom, variable);
        devices.custom = true;
        return devices;
    }
    for (size_t i = 0; i < COUNT_OF(xpu_variables); i++)
        if (env_get(env, xpu_variables[i]))
            return listed_in(arena, env, "xpu", xpu_variables[i]);
    return devices_find_gpus(arena, env);
}
