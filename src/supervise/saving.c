#include "supervise/saving.h"

#include "base/files.h"
#include "base/text.h"
#include "observe/stacks/process.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    MAX_THREADS = 64,
    READ_TRIES = 3,
    MAX_INFO = 64 * 1024,
};

/* Part of a path, and the start of a function's name after any underscores. A trainer's own
 * function covers its whole directory, and the gaps between the files. */
static const struct {
    const char *path, *function;
} saves[] = {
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
        for (size_t j = 0; j < COUNT_OF(saves); j++)
            if (text_starts(function, saves[j].function) && strstr(frame->file, saves[j].path))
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

static void set_evidence(struct saving *saving, struct arena *arena, const char *words)
{
    saving->answer = SAVING_YES;
    snprintf(saving->evidence, sizeof saving->evidence, "%s", text_printable_line(arena, words));
}

/* One that has outlasted its own time-out is not expected to finish. */
static void look_at_sections(struct saving *saving, struct arena *arena,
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
        set_evidence(saving, arena, arena_printf(arena, "section `%s`", section->name));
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

static void look_at_stacks(struct saving *saving, struct arena *arena, pid_t pid)
{
    struct python_process *process = python_process_open(pid);
    uint64_t threads[MAX_THREADS];
    int count =
        process->problem ? 0 : interpreter_threads(&process->interpreter, threads, MAX_THREADS);
    for (int i = 0; i < count && i < MAX_THREADS; i++) {
        struct thread_stack read = read_stack(process, arena, threads[i]);
        const struct stack_frame *frame = read.is_read ? saving_frame(read.stack) : NULL;
        if (i == 0 && !read.is_read && saving->answer == SAVING_NO)
            saving->answer = SAVING_UNKNOWN;
        if (frame && saving->answer != SAVING_YES)
            set_evidence(
                saving, arena,
                arena_printf(arena, "`%s` in %s", frame->function, frame_base_name(frame)));
        /* A section is taken to be the main thread's. */
        if (frame ||
            (i == 0 && read.is_read && saving->answer == SAVING_YES && !saving->position)) {
            saving->in_collective = stack_collective(read.stack) != NULL;
            saving->position = read.position;
        }
        if (frame && !saving->in_collective)
            break;
    }
    python_process_close(process);
}

/* By name alone, since looking at a file may block on its server. */
static void look_at_files(struct saving *saving, struct arena *arena, pid_t pid)
{
    struct strlist descriptors = dir_list(arena, arena_printf(arena, "/proc/%d/fd", (int)pid));
    for (int i = 0; i < descriptors.count && saving->answer != SAVING_YES; i++) {
        char path[PATH_MAX] = "";
        if (readlink(arena_printf(arena, "/proc/%d/fd/%s", (int)pid, descriptors.items[i]), path,
                     sizeof path - 1) < 0 ||
            !saving_is_checkpoint_path(path))
            continue;
        const char *info = file_read(
            arena, arena_printf(arena, "/proc/%d/fdinfo/%s", (int)pid, descriptors.items[i]),
            MAX_INFO);
        const char *flags = info ? strstr(info, "flags:") : NULL;
        /* A file that is open for reading too is more likely mapped data. */
        if (flags && (strtol(flags + strlen("flags:"), NULL, 8) & O_ACCMODE) == O_WRONLY)
            set_evidence(saving, arena, arena_printf(arena, "writing %s", strrchr(path, '/') + 1));
    }
}

/* One that is stuck in the kernel could block whoever reads its memory, but not from a call that
 * only waits for a file system. A save to a slow one spends most of its time in those. */
static bool can_read_memory(struct arena *arena, const struct process *process)
{
    static const long file_calls[] = {SYS_openat,  SYS_write, SYS_writev,    SYS_pwrite64,
                                      SYS_pwritev, SYS_fsync, SYS_fdatasync, SYS_close};
    if (process->state != 'D')
        return true;
    const char *call =
        file_read(arena, arena_printf(arena, "/proc/%d/syscall", (int)process->pid), MAX_INFO);
    for (size_t i = 0; call && i < COUNT_OF(file_calls); i++)
        if (text_starts(call, arena_printf(arena, "%ld ", file_calls[i])))
            return true;
    return false;
}

struct saving saving_look(const struct attempt *attempt, const struct process_list *tree,
                          int local_rank, bool reads_stacks)
{
    struct arena arena = {0};
    struct saving saving = {0};
    bool has_process = false;
    look_at_sections(&saving, &arena, attempt, local_rank);
    for (int i = 0; i < tree->count; i++) {
        const struct process *process = &tree->items[i];
        if (process->session != attempt->workers[local_rank].pid || process->is_exiting ||
            text_equal(process->name, "pt_data_worker"))
            continue;
        has_process = true;
        bool is_readable = can_read_memory(&arena, process);
        if (!is_readable && saving.answer == SAVING_NO)
            saving.answer = SAVING_UNKNOWN;
        if (is_readable && reads_stacks)
            look_at_stacks(&saving, &arena, process->pid);
        if (saving.answer != SAVING_YES)
            look_at_files(&saving, &arena, process->pid);
    }
    arena_free(&arena);
    return has_process ? saving : (struct saving){0};
}
