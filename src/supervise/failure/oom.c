#include "supervise/failure/oom.h"

#include "base/files.h"
#include "base/strlist.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

enum {
    LONGEST_FILE = 64 * 1024
};

static long kills_in(struct arena *arena, const char *path)
{
    const char *text = file_read(arena, path, LONGEST_FILE);
    const char *line = text ? strstr(text, "\noom_kill ") : NULL;
    return line ? strtol(line + strlen("\noom_kill "), NULL, 10) : -1;
}

/* A cgroup without the memory controller is counted in an ancestor, and a container may see its
 * own cgroup at the root of the mount. */
static long kills_in_nearest(struct arena *arena, const char *mount, const char *cgroup,
                             const char *file)
{
    char *path = arena_strdup(arena, cgroup);
    for (;;) {
        long kills = kills_in(arena, arena_printf(arena, "%s%s/%s", mount, path, file));
        char *slash = strrchr(path, '/');
        if (kills >= 0 || !slash)
            return kills;
        *slash = '\0';
    }
}

static long kills_in_cgroup(struct arena *arena)
{
    struct strlist lines =
        strlist_split(arena, file_read(arena, "/proc/self/cgroup", LONGEST_FILE), '\n');
    const char *unified = NULL;
    for (int i = 0; i < lines.count; i++) {
        const char *memory = strstr(lines.items[i], ":memory:");
        if (memory)
            return kills_in_nearest(arena, "/sys/fs/cgroup/memory", memory + strlen(":memory:"),
                                    "memory.oom_control");
        if (text_starts(lines.items[i], "0::"))
            unified = lines.items[i] + strlen("0::");
    }
    return unified ? kills_in_nearest(arena, "/sys/fs/cgroup", unified, "memory.events") : -1;
}

struct oom_count oom_count_now(void)
{
    struct arena arena = {0};
    struct oom_count count = {.kills = kills_in_cgroup(&arena)};
    if (count.kills < 0)
        count = (struct oom_count){kills_in(&arena, "/proc/vmstat"), true};
    arena_free(&arena);
    return count;
}
