#include "base/proc_stat.h"

#include "base/files.h"

#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Thousands of years of one core, and far from overflowing in a sum of milliseconds. */
#define MAX_TICKS (UINT64_C(1) << 44)

enum {
    MAX_STAT_BYTES = 4096,
    MAX_MAPS_BYTES = 64 * 1024 * 1024,
    /* Fields of /proc/<pid>/stat, counted from 1. */
    FIELD_PARENT = 4,
    FIELD_GROUP = 5,
    FIELD_SESSION = 6,
    FIELD_FLAGS = 9,
    FIELD_FIRST_TIME = 14,
    FIELD_LAST_TIME = 17,
    FIELD_THREADS = 20,
    FIELD_START_TIME = 22,
    FIELD_IGNORED = 33,
    FIELD_CAUGHT = 34,
    FIELD_EXIT_CODE = 52,
    FLAG_EXITING = 0x4,
    FLAG_FORKED_WITHOUT_EXEC = 0x40,
};

static millis ticks_to_millis(unsigned long ticks)
{
    return (millis)(ticks % MAX_TICKS) * 1000 / sysconf(_SC_CLK_TCK);
}

bool process_parse(const char *stat, struct process *process)
{
    /* The name may hold anything, parentheses and blanks included. */
    const char *open = strchr(stat, '(');
    const char *close = strrchr(stat, ')');
    if (!open || !close || close < open || close[1] != ' ' || !close[2])
        return false;
    unsigned long fields[FIELD_EXIT_CODE + 1] = {0};
    const char *at = close + 3;
    for (int field = FIELD_PARENT; field <= FIELD_EXIT_CODE; field++) {
        char *end;
        fields[field] = strtoul(at, &end, 10);
        if (end == at && field <= FIELD_CAUGHT)
            return false;
        at = end;
    }
    *process = (struct process){
        .pid = (pid_t)strtol(stat, NULL, 10),
        .parent = (pid_t)fields[FIELD_PARENT],
        .group = (pid_t)fields[FIELD_GROUP],
        .session = (pid_t)fields[FIELD_SESSION],
        .state = close[2],
        .only_forked = fields[FIELD_FLAGS] & FLAG_FORKED_WITHOUT_EXEC,
        .is_exiting = fields[FIELD_FLAGS] & FLAG_EXITING,
        .wait_status = (int)(fields[FIELD_EXIT_CODE] & USHRT_MAX),
        .ignored_signals = fields[FIELD_IGNORED],
        .caught_signals = fields[FIELD_CAUGHT],
        .started_at = ticks_to_millis(fields[FIELD_START_TIME]),
    };
    for (int field = FIELD_FIRST_TIME; field <= FIELD_LAST_TIME; field++)
        process->cpu_time += ticks_to_millis(fields[field]);
    /* A process whose first thread has ended is shown as a zombie while the others run. */
    if (process->state == 'Z' && fields[FIELD_THREADS] > 1)
        process->state = 'S';
    snprintf(process->name, sizeof process->name, "%.*s", (int)(close - open - 1), open + 1);
    return true;
}

bool process_ignores(const struct process *process, int signal)
{
    return process->ignored_signals & (1UL << (signal - 1));
}

bool process_catches(const struct process *process, int signal)
{
    return process->caught_signals & (1UL << (signal - 1));
}

bool process_has_library(const struct process *process, const char *name)
{
    struct arena arena = {0};
    const char *maps =
        file_read(&arena, arena_printf(&arena, "/proc/%d/maps", (int)process->pid), MAX_MAPS_BYTES);
    bool found = maps && strstr(maps, name);
    arena_free(&arena);
    return found;
}

long long process_read_number(pid_t pid, const char *file, const char *name)
{
    struct arena arena = {0};
    long long number = proc_file_number(arena_printf(&arena, "/proc/%d/%s", (int)pid, file), name);
    arena_free(&arena);
    return number > 0 ? number : 0;
}

bool process_read(pid_t pid, struct process *process)
{
    struct arena arena = {0};
    const char *stat =
        file_read(&arena, arena_printf(&arena, "/proc/%d/stat", (int)pid), MAX_STAT_BYTES);
    bool ok = process_parse(stat ? stat : "", process);
    arena_free(&arena);
    return ok;
}

struct strlist process_threads(struct arena *arena, pid_t pid)
{
    return dir_list(arena, arena_printf(arena, "/proc/%d/task", (int)pid));
}

void process_kill_with_group(pid_t pid, pid_t group)
{
    if (group > 1)
        kill(-group, SIGKILL);
    kill(pid, SIGKILL);
}
