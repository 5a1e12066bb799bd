#include "supervise/worker_probe.h"

#include "base/files.h"
#include "base/text.h"
#include "observe/stacks/stacks.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TORCH_DATA_LOADER "pt_data_worker"

enum {
    MAX_THREADS = 64,
    READ_TRIES = 3,
    MAX_PROC_FILE_BYTES = 64 * 1024,
};

/* Part of a path, and the start of a function's name after any underscores. A trainer's own
 * function covers its whole directory, and the gaps between the files. */
static const struct {
    const char *path, *function;
} save_functions[] = {
    {"/torch/serialization.py", "save"},
    {"/torch/jit/", "save"},
    {"/torch/export/", "save"},
    {"/torch/distributed/checkpoint/", "save"},
    {"/torch/distributed/checkpoint/", "write_"},
    {"/safetensors/", "save"},
    {"/paddle/framework/io.py", "save"},
    {"/paddle/jit/api.py", "save"},
    {"/paddle/static/io.py", "save"},
    {"/paddle/hapi/model.py", "save"},
    {"/paddle/distributed/", "save_state_dict"},
    {"/paddle/distributed/", "save_persistables"},
    {"/paddlenlp/", "save_"},
    {"/transformers/", "save_"},
    {"/accelerate/", "save_"},
    {"/diffusers/", "save_pretrained"},
    {"/peft/", "save_pretrained"},
    {"/deepspeed/", "save_checkpoint"},
    {"/megatron/", "save_checkpoint"},
    {"/lightning/", "save_checkpoint"},
    {"/lightning/", "save_topk_checkpoint"},
    {"/pytorch_lightning/", "save_checkpoint"},
    {"/pytorch_lightning/", "save_topk_checkpoint"},
    {"/lightning_fabric/", "save_checkpoint"},
    {"/longboat/fleet.py", "save"},
};

const struct stack_frame *saving_frame(struct stack stack)
{
    for (int i = stack.count - 1; i >= 0; i--) {
        const struct stack_frame *frame = &stack.frames[i];
        const char *function = frame->function + strspn(frame->function, "_");
        for (size_t j = 0; j < COUNT_OF(save_functions); j++)
            if (text_starts(function, save_functions[j].function) &&
                strstr(frame->file, save_functions[j].path))
                return frame;
    }
    return NULL;
}

bool saving_is_checkpoint_path(const char *path)
{
    static const char *const extensions[] = {
        "pt", "pth", "ckpt", "safetensors", "distcp", "pdparams", "pdopt", "pdmodel", "pdiparams"};
    /* What may follow one while the file is written, or holds it. */
    static const char *const endings[] = {"",         ".tmp", ".temp", ".part",
                                          ".partial", ".new", ".tar",  NULL};
    const char *name = strrchr(path, '/');
    for (const char *dot = name; dot && (dot = strchr(dot + 1, '.'));)
        for (size_t i = 0; i < COUNT_OF(extensions); i++)
            if (text_starts(dot + 1, extensions[i]) &&
                text_is_among(dot + 1 + strlen(extensions[i]), endings))
                return true;
    return false;
}

static void set_saving(struct saving *saving, struct arena *arena, const char *evidence)
{
    saving->state = SAVING_YES;
    snprintf(saving->evidence, sizeof saving->evidence, "%s", text_printable_line(arena, evidence));
}

/* A section that has outlasted its own time-out is not expected to finish. */
static void check_sections(struct saving *saving, struct arena *arena,
                           const struct attempt *attempt, int local_rank)
{
    struct sections sections;
    attempt_read_sections(attempt, local_rank, &sections);
    for (int i = 0; i < sections.open_count; i++) {
        const struct section *section = &sections.open[i];
        if (!section->is_saving)
            continue;
        if (section->timeout && section == sections_limiting(&sections) &&
            clock_now() - attempt_section_progress_at(attempt, local_rank, &sections) >=
                section->timeout)
            return;
        set_saving(saving, arena, arena_printf(arena, "section `%s`", section->name));
    }
}

static struct thread_stack read_stack(const struct python_process *process, struct arena *arena,
                                      uint64_t thread)
{
    struct thread_stack read = {0};
    for (int i = 0; i < READ_TRIES && !read.is_read; i++)
        read = interpreter_stack(&process->interpreter, arena, thread, NAMES_ONLY);
    return read;
}

static void check_stacks(struct saving *saving, struct arena *arena, pid_t pid)
{
    struct python_process *process = python_process_open(pid);
    uint64_t threads[MAX_THREADS];
    int count =
        process->problem ? 0 : interpreter_threads(&process->interpreter, threads, MAX_THREADS);
    for (int i = 0; i < count && i < MAX_THREADS; i++) {
        struct thread_stack read = read_stack(process, arena, threads[i]);
        const struct stack_frame *frame = read.is_read ? saving_frame(read.stack) : NULL;
        if (i == 0 && !read.is_read && saving->state == SAVING_NO)
            saving->state = SAVING_UNKNOWN;
        if (frame && saving->state != SAVING_YES)
            set_saving(saving, arena,
                       arena_printf(arena, "`%s` in %s", frame->function, frame_base_name(frame)));
        /* A section is taken to be the main thread's. */
        if (frame || (i == 0 && read.is_read && saving->state == SAVING_YES && !saving->position)) {
            saving->in_collective = stack_collective(read.stack) != NULL;
            saving->position = read.position;
        }
        if (frame && !saving->in_collective)
            break;
    }
    python_process_close(process);
}

/* By name alone, since stat() on a file may block on its server. */
static void check_open_files(struct saving *saving, struct arena *arena, pid_t pid)
{
    struct strlist descriptors = dir_list(arena, arena_printf(arena, "/proc/%d/fd", (int)pid));
    for (int i = 0; i < descriptors.count && saving->state != SAVING_YES; i++) {
        char path[PATH_MAX] = "";
        if (readlink(arena_printf(arena, "/proc/%d/fd/%s", (int)pid, descriptors.items[i]), path,
                     sizeof path - 1) < 0 ||
            !saving_is_checkpoint_path(path))
            continue;
        const char *info = file_read(
            arena, arena_printf(arena, "/proc/%d/fdinfo/%s", (int)pid, descriptors.items[i]),
            MAX_PROC_FILE_BYTES);
        const char *flags = info ? strstr(info, "flags:") : NULL;
        /* A file that is open for reading too is more likely mapped data. */
        if (flags && (strtol(flags + strlen("flags:"), NULL, 8) & O_ACCMODE) == O_WRONLY)
            set_saving(saving, arena, arena_printf(arena, "writing %s", strrchr(path, '/') + 1));
    }
}

/* A process that is stuck in the kernel could block whoever reads its memory, but not from a call
 * that only waits for a file system. A save to a slow one spends most of its time in those. */
static bool can_read_memory(struct arena *arena, const struct process *process)
{
    static const long file_calls[] = {SYS_openat,  SYS_write, SYS_writev,    SYS_pwrite64,
                                      SYS_pwritev, SYS_fsync, SYS_fdatasync, SYS_close};
    if (process->state != 'D')
        return true;
    const char *call = file_read(arena, arena_printf(arena, "/proc/%d/syscall", (int)process->pid),
                                 MAX_PROC_FILE_BYTES);
    for (size_t i = 0; call && i < COUNT_OF(file_calls); i++)
        if (text_starts(call, arena_printf(arena, "%ld ", file_calls[i])))
            return true;
    return false;
}

static bool may_be_saving(const struct process *process)
{
    return !process->is_exiting && !text_equal(process->name, TORCH_DATA_LOADER);
}

static void probe_saving(struct worker_probe *probe, struct arena *arena)
{
    struct saving *saving = &probe->saving;
    bool reads_stacks = clock_now() < probe->reads_stacks_until;
    for (int i = 0; i < probe->process_count; i++) {
        const struct process *process = &probe->processes[i].process;
        if (!may_be_saving(process))
            continue;
        bool is_readable = can_read_memory(arena, process);
        if (!is_readable && saving->state == SAVING_NO)
            saving->state = SAVING_UNKNOWN;
        if (is_readable && reads_stacks)
            check_stacks(saving, arena, process->pid);
        if (saving->state != SAVING_YES)
            check_open_files(saving, arena, process->pid);
    }
}

/* Every CUDA build of PyTorch loads libnccl, used or not. Its NCCL groups have threads with these
 * names from 2.4 on, and NCCL itself maps shared memory. Paddle loads the library on first use. */
static bool uses_nccl(struct arena *arena, const struct process *process)
{
    struct strlist threads = process_threads(arena, process->pid);
    for (int i = 0; i < threads.count; i++) {
        const char *name = file_read(
            arena,
            arena_printf(arena, "/proc/%d/task/%s/comm", (int)process->pid, threads.items[i]),
            sizeof process->name);
        if (name && (text_starts(name, "pt_nccl_") || text_starts(name, "NCCL")))
            return true;
    }
    if (process_has_library(process, "/dev/shm/nccl-"))
        return true;
    return process_has_library(process, "/libpaddle.") && process_has_library(process, "libnccl") &&
           process_has_library(process, "/dev/nvidia") && !process_has_library(process, "libtorch");
}

static void probe_process(struct process_probe *probe, struct arena *arena, bool before_signal)
{
    const struct process *process = &probe->process;
    /* Paddle's data loaders have no name of their own. */
    if (before_signal && !probe->is_data_loader && process->only_forked)
        probe->is_data_loader = process_has_library(process, "/libpaddle.");
    if (!probe->wants_stack || probe->is_data_loader || process->state == 'D')
        return;
    if (before_signal)
        probe->uses_nccl = uses_nccl(arena, process);
    for (int i = 0; i < READ_TRIES && !probe->stack.known; i++)
        probe->stack = stacks_sample(process->pid);
}

void worker_probe_run(struct worker_probe *probe)
{
    struct arena arena = {0};
    if (probe->wants_saving)
        probe_saving(probe, &arena);
    /* The signal does not follow a probe that finds such a save. */
    bool before_signal = probe->before_signal && !saving_is_independent(&probe->saving);
    for (int i = 0; i < probe->process_count; i++) {
        const struct process *process = &probe->processes[i].process;
        probe_process(&probe->processes[i], &arena, before_signal);
        if (probe->before_signal)
            continue;
        probe->usage.cpu_time += process->cpu_time;
        probe->usage.written_bytes += process_read_number(process->pid, "io", "wchar:");
    }
    probe->is_complete = true;
    arena_free(&arena);
}

void worker_probe_init(struct worker_probe *probe, struct arena *arena,
                       const struct attempt *attempt, const struct process_list *tree,
                       int local_rank)
{
    *probe = (struct worker_probe){.local_rank = local_rank,
                                   .session = attempt->workers[local_rank].pid,
                                   .reads_stacks_until = NEVER};
    size_t count = 0;
    for (int i = 0; i < tree->count; i++)
        count += tree->items[i].session == probe->session;
    probe->processes = arena_alloc(arena, count, sizeof *probe->processes);
    bool is_alive = false;
    for (int i = 0; i < tree->count; i++) {
        const struct process *process = &tree->items[i];
        if (process->session != probe->session)
            continue;
        probe->processes[probe->process_count++] = (struct process_probe){
            .process = *process, .is_data_loader = text_equal(process->name, TORCH_DATA_LOADER)};
        is_alive |= may_be_saving(process);
    }
    if (is_alive)
        check_sections(&probe->saving, arena, attempt, local_rank);
}
