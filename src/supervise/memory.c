#include "supervise/memory.h"

#include "base/files.h"
#include "base/text.h"

#include <limits.h>
#include <string.h>

enum {
    MAX_FILE = 64 * 1024,
    MARGIN_SHARE = 20,
};

/* The two versions of cgroups have the same figures under other names. */
struct cgroup_names {
    const char *mount, *events, *limit, *usage, *active_cache, *inactive_cache;
};

static const struct cgroup_names version_1 = {"/sys/fs/cgroup/memory", "memory.oom_control",
                                              "memory.limit_in_bytes", "memory.usage_in_bytes",
                                              "total_active_file ",    "total_inactive_file "};
static const struct cgroup_names version_2 = {"/sys/fs/cgroup", "memory.events", "memory.max",
                                              "memory.current", "active_file ",  "inactive_file "};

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
        strlist_split(arena, file_read(arena, "/proc/self/cgroup", MAX_FILE), '\n');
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

static long long cgroup_figure(struct cgroup *cgroup, const char *file, const char *name)
{
    return proc_file_number(
        arena_printf(&cgroup->arena, "%s%s/%s", cgroup->names->mount, cgroup->path, file), name);
}

struct oom_count oom_count_now(void)
{
    struct cgroup cgroup;
    struct oom_count count = {.kills = -1};
    for (cgroup_find(&cgroup); cgroup.path && count.kills < 0; cgroup_go_up(&cgroup))
        count.kills = (long)cgroup_figure(&cgroup, cgroup.names->events, "oom_kill ");
    arena_free(&cgroup.arena);
    return count.kills >= 0
               ? count
               : (struct oom_count){(long)proc_file_number("/proc/vmstat", "oom_kill "), true};
}

static long long spare_in(struct cgroup *cgroup)
{
    const struct cgroup_names *names = cgroup->names;
    long long limit = cgroup_figure(cgroup, names->limit, "");
    if (limit < 0)
        return LLONG_MAX;
    long long cache = cgroup_figure(cgroup, "memory.stat", names->active_cache) +
                      cgroup_figure(cgroup, "memory.stat", names->inactive_cache);
    return limit - limit / MARGIN_SHARE - (cgroup_figure(cgroup, names->usage, "") - cache);
}

long long memory_to_spare(void)
{
    struct cgroup cgroup;
    long long available = proc_file_number("/proc/meminfo", "MemAvailable:");
    long long least =
        available < 0
            ? LLONG_MAX
            : (available - proc_file_number("/proc/meminfo", "MemTotal:") / MARGIN_SHARE) * 1024;
    for (cgroup_find(&cgroup); cgroup.path; cgroup_go_up(&cgroup)) {
        long long spare = spare_in(&cgroup);
        least = spare < least ? spare : least;
    }
    arena_free(&cgroup.arena);
    return least;
}
