#include "observe/stacks/process.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/text.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_FILE = 4096,
    SECOND_LOOK_MS = 10,
    MAX_READS = 4 * 1000 * 1000,
};

static struct process_facts read_task(struct arena *arena, const char *dir)
{
    const char *stat = file_read(arena, arena_printf(arena, "%s/stat", dir), MAX_FILE);
    /* The name may hold anything, parentheses included. */
    const char *open = stat ? strchr(stat, '(') : NULL;
    const char *close = open ? strrchr(open, ')') : NULL;
    if (!close || strlen(close) < 4)
        return (struct process_facts){.name = "", .state = 'X'};
    return (struct process_facts){
        .parent = (pid_t)strtol(close + 3, NULL, 10),
        .name = arena_strndup(arena, open + 1, (size_t)(close - open - 1)),
        .state = close[2],
    };
}

/* The directory of a thread that is uninterruptible for longer than a read from disk, or NULL. */
static const char *find_uninterruptible(struct arena *arena, const char *process)
{
    struct strlist tasks = dir_list(arena, arena_printf(arena, "%s/task", process));
    struct strlist suspects = {0};
    for (int i = 0; i < tasks.count; i++) {
        const char *dir = arena_printf(arena, "%s/task/%s", process, tasks.items[i]);
        if (read_task(arena, dir).state == 'D')
            strlist_add(arena, &suspects, dir);
    }
    if (suspects.count > 0) {
        struct timespec pause = clock_span(SECOND_LOOK_MS);
        nanosleep(&pause, NULL);
    }
    for (int i = 0; i < suspects.count; i++)
        if (read_task(arena, suspects.items[i]).state == 'D')
            return suspects.items[i];
    return NULL;
}

struct process_facts process_facts(struct arena *arena, pid_t pid)
{
    const char *dir = arena_printf(arena, "/proc/%d", (int)pid);
    struct process_facts facts = read_task(arena, dir);
    facts.pid = pid;
    const char *stuck = find_uninterruptible(arena, dir);
    if (stuck)
        facts.state = 'D';
    else if (facts.state == 'D')
        facts.state = 'R';
    const char *channel =
        file_read(arena, arena_printf(arena, "%s/wchan", stuck ? stuck : dir), MAX_FILE);
    if (!text_is_blank(channel) && !text_equal(channel, "0"))
        facts.wait_channel = channel;
    return facts;
}

const char *process_facts_state(const struct process_facts *facts)
{
    switch (facts->state) {
    case 'R':
        return "running";
    case 'T':
    case 't':
        return "stopped";
    case 'D':
        return "uninterruptible";
    case 'X':
    case 'Z':
        return "gone";
    default:
        return "sleeping";
    }
}

static int open_in_proc(pid_t pid, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", (int)pid, name);
    return open(path, O_RDONLY | O_CLOEXEC);
}

static struct program find_program(pid_t pid)
{
    struct program program = {0};
    int fd = open_in_proc(pid, "auxv");
    if (fd < 0)
        return program;
    Elf64_auxv_t entries[64];
    ssize_t length = read(fd, entries, sizeof entries);
    close(fd);
    for (ssize_t i = 0; i < length / (ssize_t)sizeof *entries; i++) {
        if (entries[i].a_type == AT_PHDR)
            program.headers = entries[i].a_un.a_val;
        else if (entries[i].a_type == AT_PHNUM)
            program.header_count = entries[i].a_un.a_val;
    }
    return program;
}

static bool read_block(void *context, uint64_t address, uint8_t *block)
{
    const struct python_process *process = context;
    return address <= INT64_MAX &&
           pread(process->fd, block, MEMORY_BLOCK, (off_t)address) == MEMORY_BLOCK;
}

static const char *why_not_opened(int number)
{
    if (number == ENOENT || number == ESRCH)
        return "it has ended";
    if (number == EACCES || number == EPERM)
        return "reading its memory is not permitted";
    return "its memory cannot be opened";
}

struct python_process *python_process_open(pid_t pid)
{
    struct python_process *process = xcalloc(1, sizeof *process);
    process->fd = open_in_proc(pid, "mem");
    if (process->fd < 0) {
        process->problem = why_not_opened(errno);
        return process;
    }
    process->memory.read_block = read_block;
    process->memory.context = process;
    process->memory.reads_left = MAX_READS;
    enum finding finding =
        interpreter_find(&process->interpreter, &process->memory, find_program(pid));
    process->is_python = finding != FOUND_NO_PYTHON;
    if (finding != FOUND_PYTHON)
        process->problem =
            process->is_python ? "its Python is not 3.8 to 3.15" : "it is not Python";
    return process;
}

void python_process_close(struct python_process *process)
{
    if (process->fd >= 0)
        close(process->fd);
    free(process);
}
