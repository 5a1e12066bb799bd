#include "supervise/memory.h"

#include "base/files.h"
#include "base/text.h"

#include <limits.h>
#include <string.h>

enum {
    MAX_FILE_BYTES = 64 * 1024,
    MARGIN_DIVISOR = 20,
};

/* The two versions of cgroups have the same numbers under other names. */
struct cgroup_names {
    const char *mount, *events, *limit, *usage, *active_cache, *inactive_cache;
};

static const struct cgroup_names version_1 = {
    .mount = "/sys/fs/cgroup/memory",
    .events = "memory.oom_control",
    .limit = "memory.limit_in_bytes",
    .usage = "memory.usage_in_bytes",
    .active_cache = "total_active_file ",
    .inactive_cache = "total_inactive_file ",
};

static const struct cgroup_names version_2 = {
    .mount = "/sys/fs/cgroup",
    .events = "memory.events",
    .limit = "memory.max",
    .usage = "memory.current",
    .active_cache = "active_file ",
    .inactive_cache = "inactive_file ",
};

struct cgroup {
    struct arena arena;
    const struct cgroup_names *names;
    char *path; /* NULL above the root */
};

static void cgroup_find(struct cgroup *cgroup)
{
    *cgroup = (struct cgroup){.names = &version_2};
    struct arena *arena = &cgroup->arena;
    struct strlist lines =
        strlist_split(arena, file_read(arena, "/proc/self/cgroup", MAX_FILE_BYTES), '\n');
    for (int i = 0; i < lines.count; i++) {
        const char *memory = strstr(lines.items[i], ":memory:");
        if (memory) {
            cgroup->names = &version_1;
            cgroup->path = arena_strdup(arena, memory + strlen(":memory:"));
            return;
        }
        if (text_starts(lines.items[i], "0::"))
            cgroup->path = arena_strdup(arena, lines.items[i] + strlen("0::"));
    }
}

/* A cgroup without the memory controller is counted in an ancestor, and a container may see its own
 * cgroup at the root of the mount. */
static void cgroup_go_up(struct cgroup *cgroup)
{
    char *slash = strrchr(cgroup->path, '/');
    if (slash)
        *slash = '\0';
    else
        cgroup->path = NULL;
}

static long long cgroup_read_number(struct cgroup *cgroup, const char *file, const char *name)
{
    return proc_file_number(
        arena_printf(&cgroup->arena, "%s%s/%s", cgroup->names->mount, cgroup->path, file), name);
}

struct oom_count oom_count_now(void)
{
    struct cgroup cgroup;
    long long kills = -1;
    for (cgroup_find(&cgroup); cgroup.path && kills < 0; cgroup_go_up(&cgroup))
        kills = cgroup_read_number(&cgroup, cgroup.names->events, "oom_kill ");
    arena_free(&cgroup.arena);
    if (kills >= 0)
        return (struct oom_count){.kills = (long)kills};
    return (struct oom_count){.kills = (long)proc_file_number("/proc/vmstat", "oom_kill "),
                              .whole_machine = true};
}

static long long cgroup_free_bytes(struct cgroup *cgroup)
{
    const struct cgroup_names *names = cgroup->names;
    long long limit = cgroup_read_number(cgroup, names->limit, "");
    if (limit < 0)
        return LLONG_MAX;
    long long cache = cgroup_read_number(cgroup, "memory.stat", names->active_cache) +
                      cgroup_read_number(cgroup, "memory.stat", names->inactive_cache);
    return limit - limit / MARGIN_DIVISOR - (cgroup_read_number(cgroup, names->usage, "") - cache);
}

long long memory_free_bytes(void)
{
    struct cgroup cgroup;
    long long available = proc_file_number("/proc/meminfo", "MemAvailable:");
    long long least =
        available < 0
            ? LLONG_MAX
            : (available - proc_file_number("/proc/meminfo", "MemTotal:") / MARGIN_DIVISOR) * 1024;
    for (cgroup_find(&cgroup); cgroup.path; cgroup_go_up(&cgroup)) {
        long long free_bytes = cgroup_free_bytes(&cgroup);
        least = free_bytes < least ? free_bytes : least;
    }
    arena_free(&cgroup.arena);
    return least;
}
