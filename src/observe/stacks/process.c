#include "observe/stacks/process.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/proc_stat.h"
#include "base/text.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_PROC_FILE_BYTES = 4096,
    RECHECK_DELAY_MS = 10,
    MAX_READS = 4 * 1000 * 1000,
};

/* Its state is 'X' if it is gone. */
static struct process read_task(struct arena *arena, const char *dir)
{
    const char *stat = file_read(arena, arena_printf(arena, "%s/stat", dir), MAX_PROC_FILE_BYTES);
    struct process task;
    if (!stat || !process_parse(stat, &task))
        return (struct process){.state = 'X'};
    return task;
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
        struct timespec pause = clock_span(RECHECK_DELAY_MS);
        nanosleep(&pause, NULL);
    }
    for (int i = 0; i < suspects.count; i++)
        if (read_task(arena, suspects.items[i]).state == 'D')
            return suspects.items[i];
    return NULL;
}

struct process_status process_status_read(struct arena *arena, pid_t pid)
{
    const char *dir = arena_printf(arena, "/proc/%d", (int)pid);
    struct process task = read_task(arena, dir);
    struct process_status status = {.pid = pid,
                                    .parent = task.parent,
                                    .name = arena_strdup(arena, task.name),
                                    .state = task.state};
    const char *stuck = find_uninterruptible(arena, dir);
    if (stuck)
        status.state = 'D';
    else if (status.state == 'D')
        status.state = 'R';
    const char *channel =
        file_read(arena, arena_printf(arena, "%s/wchan", stuck ? stuck : dir), MAX_PROC_FILE_BYTES);
    if (!text_is_blank(channel) && !text_equal(channel, "0"))
        status.wait_channel = channel;
    return status;
}

const char *process_status_name(const struct process_status *status)
{
    switch (status->state) {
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

static struct elf_program find_program(pid_t pid)
{
    struct elf_program program = {0};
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
    enum interpreter_result result =
        interpreter_find(&process->interpreter, &process->memory, find_program(pid));
    process->is_python = result != FOUND_NO_PYTHON;
    if (result != FOUND_PYTHON)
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
