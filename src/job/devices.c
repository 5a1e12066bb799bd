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
    struct devices devices = {.type = type, .variable = variable};
    const char *list = env_get(env, variable);
    devices.listed = list && !text_equal(list, "all");
    /* Slurm says NoDevFiles to a job that was given no GPU. */
    if (devices.listed && !text_equal(list, "NoDevFiles"))
        devices.labels = devices_parse_list(arena, list);
    return devices;
}

struct devices devices_find_gpus(struct arena *arena, const struct env *env)
{
    struct devices gpus = listed_in(arena, env, "gpu", "CUDA_VISIBLE_DEVICES");
    if (gpus.listed)
        return gpus;
    struct nvml *nvml = nvml_open();
    for (int index = 0, count = nvml_count(nvml); index < count; index++)
        strlist_add(arena, &gpus.labels, arena_printf(arena, "%d", index));
    nvml_close(nvml);
    return gpus;
}

static struct devices find_custom(struct arena *arena, const struct env *env, const char *type)
{
    char *variable = arena_printf(arena, "%s_VISIBLE_DEVICES", type);
    for (char *letter = variable; *letter; letter++)
        *letter = (char)toupper((unsigned char)*letter);
    struct devices devices = listed_in(arena, env, type, variable);
    devices.custom = true;
    return devices;
}

struct devices devices_find(struct arena *arena, const struct env *env)
{
    static const char *const xpu_variables[] = {"XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"};
    const char *custom = env_get_or(env, "PADDLE_XCCL_BACKEND", NULL);
    if (custom)
        return find_custom(arena, env, custom);
    for (size_t i = 0; i < COUNT_OF(xpu_variables); i++)
        if (env_get(env, xpu_variables[i]))
            return listed_in(arena, env, "xpu", xpu_variables[i]);
    return devices_find_gpus(arena, env);
}
