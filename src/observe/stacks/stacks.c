#include "observe/stacks/stacks.h"

#include "base/files.h"
#include "base/proc_stat.h"
#include "base/text.h"

#include <elf.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_PROCESSES = 256,
    MAX_THREADS = 64,
    SPIN_SAMPLES = 4,
    MAX_MAIN_THREAD_TRIES = 50,
    PAUSE_MS = 3,
    MAX_PROC_FILE_BYTES = 4096,
    RECHECK_DELAY_MS = 10,
    MAX_READS = 4 * 1000 * 1000,
    EXCEPTION_FRAMES = 48,
    ALL_KEPT = KEPT_INNERMOST + KEPT_OUTERMOST,
};

/* ---- Processes ---- */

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
    if (suspects.count > 0)
        poll(NULL, 0, RECHECK_DELAY_MS);
    for (int i = 0; i < suspects.count; i++)
        if (read_task(arena, suspects.items[i]).state == 'D')
            return suspects.items[i];
    return NULL;
}

/* The state is the first thread's, unless another stays uninterruptible for some milliseconds. */
static struct process_status process_status_read(struct arena *arena, pid_t pid)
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

static const char *process_status_name(const struct process_status *status)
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

/* ---- Dumps as JSON ---- */

struct dump_limits {
    int main_frames, threads, thread_frames, children, child_frames;
};

/* The last fits whatever the names are. */
static const struct dump_limits limits_to_try[] = {
    {.main_frames = ALL_KEPT,
     .threads = 64,
     .thread_frames = 64,
     .children = 16,
     .child_frames = 32},
    {.main_frames = ALL_KEPT,
     .threads = 32,
     .thread_frames = 16,
     .children = 8,
     .child_frames = 24},
    {.main_frames = 96, .threads = 16, .thread_frames = 8, .children = 4, .child_frames = 16},
    {.main_frames = 48, .threads = 8, .thread_frames = 4, .children = 2, .child_frames = 12},
    {.main_frames = 16, .threads = 2, .thread_frames = 4, .children = 1, .child_frames = 4},
    {.main_frames = 8, .threads = 1, .thread_frames = 0, .children = 0, .child_frames = 0},
};

static json_t *frames_to_json(struct stack stack, int max_count)
{
    int outermost = max_count / 4;
    int innermost = max_count - outermost;
    json_t *frames = json_array();
    json_t *last = NULL;
    json_int_t omitted = 0;
    for (int i = 0; i < stack.count; i++) {
        const struct stack_frame *frame = &stack.frames[i];
        if (i >= innermost && i < stack.count - outermost) {
            omitted += 1 + frame->omitted;
            continue;
        }
        if (omitted > 0)
            json_object_set_new(last, "omitted", json_integer(omitted));
        last = json_pack("{s:o, s:o, s:i}", "function", json_text(frame->function), "file",
                         json_text(frame->file), "line", frame->line);
        json_array_append_new(frames, last);
        omitted = frame->omitted;
    }
    return frames;
}

static json_t *threads_to_json(const struct process_dump *dump, int max_count, int main_frames,
                               int other_frames)
{
    json_t *threads = json_array();
    for (int i = 0; i < dump->count && i < max_count; i++) {
        const struct thread_stack *read = &dump->threads[i];
        json_t *thread = json_pack("{s:o}", "frames",
                                   frames_to_json(read->stack, i ? other_frames : main_frames));
        if (read->native_id > 0 && read->native_id <= INT32_MAX)
            json_object_set_new(thread, "id", json_integer((json_int_t)read->native_id));
        json_array_append_new(threads, thread);
    }
    return threads;
}

static json_t *main_thread_to_json(const struct main_thread *main)
{
    const struct python_exception *exception = &main->exception;
    return json_pack("{s:i, s:I, s:o, s:[{s:o}]}", "state", (int)main->state, "id",
                     (json_int_t)(exception->address >> 1), "exception", json_text(exception->text),
                     "threads", "frames", frames_to_json(exception->stack, EXCEPTION_FRAMES));
}

static json_t *process_to_json(const struct process_dump *dump, json_t *threads)
{
    const struct process_status *status = &dump->status;
    json_t *json =
        json_pack("{s:i, s:o, s:s, s:o}", "pid", (int)status->pid, "name", json_text(status->name),
                  "state", process_status_name(status), "threads", threads);
    if (status->state == 't')
        json_object_set_new(json, "traced", json_true());
    if (status->wait_channel)
        json_object_set_new(json, "wait_channel", json_text(status->wait_channel));
    if (dump->problem)
        json_object_set_new(json, "problem", json_text(dump->problem));
    if (dump->main.state != MAIN_UNKNOWN)
        json_object_set_new(json, "main", main_thread_to_json(&dump->main));
    if (dump->spins_in_place)
        json_object_set_new(json, "spins_in_place", json_true());
    return json;
}

static json_t *dump_within(const struct dump_limits *limits, const struct process_dump *trainer,
                           const struct process_dump *children, int count)
{
    json_t *threads =
        threads_to_json(trainer, limits->threads, limits->main_frames, limits->thread_frames);
    int more_threads = trainer->total - (int)json_array_size(threads);
    json_t *json = process_to_json(trainer, threads);
    json_t *list = json_array();
    for (int i = 0; i < count && i < limits->children; i++)
        json_array_append_new(
            list, process_to_json(&children[i],
                                  threads_to_json(&children[i], 1, limits->child_frames, 0)));
    json_object_set_new(json, "children", list);
    if (more_threads > 0)
        json_object_set_new(json, "more_threads", json_integer(more_threads));
    if (count > limits->children)
        json_object_set_new(json, "more_children", json_integer(count - limits->children));
    return json;
}

json_t *process_dump_to_json(const struct process_dump *trainer,
                             const struct process_dump *children, int count)
{
    for (size_t i = 0;; i++) {
        json_t *json = dump_within(&limits_to_try[i], trainer, children, count);
        if (i + 1 == COUNT_OF(limits_to_try) ||
            json_dumpb(json, NULL, 0, JSON_COMPACT) <= STACKS_MAX_JSON_BYTES)
            return json;
        json_decref(json);
    }
}

/* ---- Taking dumps ---- */

struct stack_sample stacks_sample(pid_t pid)
{
    struct stack_sample sample = {0};
    struct python_process *process = python_process_open(pid);
    uint64_t thread;
    if (!process->problem && interpreter_threads(&process->interpreter, &thread, 1) > 0) {
        struct arena arena = {0};
        struct thread_stack read =
            interpreter_stack(&process->interpreter, &arena, thread, NAMES_ONLY);
        sample = (struct stack_sample){.known = read.is_read,
                                       .position = read.position,
                                       .in_collective = stack_collective(read.stack) != NULL};
        arena_free(&arena);
    }
    python_process_close(process);
    return sample;
}

static int64_t cpu_nanoseconds(pid_t pid)
{
    clockid_t clock;
    struct timespec time;
    if (clock_getcpuclockid(pid, &clock) != 0 || clock_gettime(clock, &time) != 0)
        return 0;
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Whether it uses the CPU and yet stays at one instruction, as a wait for a GPU does. */
static bool spins_in_place(pid_t pid, uint64_t position)
{
    int64_t before = cpu_nanoseconds(pid);
    for (int sample = 0; sample < SPIN_SAMPLES; sample++) {
        poll(NULL, 0, PAUSE_MS);
        if (stacks_sample(pid).position != position)
            return false;
    }
    return cpu_nanoseconds(pid) > before;
}

/* A thread that has lost the CPU in the middle of a call is inconsistent until it runs again. */
static struct thread_stack read_with_retries(const struct interpreter *python, struct arena *arena,
                                             uint64_t thread, int tries)
{
    struct thread_stack read = interpreter_stack(python, arena, thread, WITH_LINES);
    while (!read.is_read && --tries > 0) {
        poll(NULL, 0, PAUSE_MS);
        read = interpreter_stack(python, arena, thread, WITH_LINES);
    }
    return read;
}

/* With `printed`, it also finds the main thread's state. */
static void read_threads(struct arena *arena, struct process_dump *dump, int max_count,
                         const struct source_location *printed)
{
    struct python_process *process = python_process_open(dump->status.pid);
    dump->is_python = process->is_python;
    dump->problem = process->problem;
    dump->count = 0;
    if (!process->problem) {
        uint64_t threads[MAX_THREADS];
        dump->total = interpreter_threads(&process->interpreter, threads, max_count);
        dump->count = dump->total < max_count ? dump->total : max_count;
        dump->threads = arena_alloc(arena, (size_t)max_count, sizeof *dump->threads);
        for (int i = 0; i < dump->count; i++)
            dump->threads[i] =
                read_with_retries(&process->interpreter, arena, threads[i],
                                  i == 0 && dump->status.state == 'R' ? MAX_MAIN_THREAD_TRIES : 1);
        if (printed)
            dump->main = main_thread_read(&process->interpreter, arena, dump->status.pid,
                                          dump->count ? threads[0] : 0, dump->threads, *printed);
        if (dump->count > 0 && !dump->threads[0].is_read)
            dump->problem = "its stack could not be read";
        else if (dump->count == 0 || dump->threads[0].stack.count == 0)
            dump->problem = "it runs no Python code";
    }
    python_process_close(process);
}

static bool is_stuck(const struct process_dump *dump)
{
    return strchr("TtD", dump->status.state) != NULL;
}

/* The index of the parent of `all[child]`, or -1. */
static int find_parent(const struct process_dump *all, int count, int child)
{
    for (int i = 0; i < count; i++)
        if (all[i].status.pid == all[child].status.parent)
            return i;
    return -1;
}

static int count_ancestors(const struct process_dump *all, int count, int of)
{
    int ancestors = 0;
    for (int parent; ancestors < count && (parent = find_parent(all, count, of)) >= 0; of = parent)
        ancestors++;
    /* An orphan is no candidate while the leader has a Python process below it. */
    return of == 0 ? ancestors : count + ancestors;
}

/* The topmost Python process. Without one, a process that is stuck, or else the leader. */
static int find_trainer(const struct process_dump *all, int count)
{
    int found = -1;
    int fewest = 0;
    for (int i = 0; i < count; i++) {
        int ancestors = count_ancestors(all, count, i);
        if (all[i].is_python && (found < 0 || ancestors < fewest)) {
            found = i;
            fewest = ancestors;
        }
    }
    for (int i = 0; found < 0 && i < count; i++)
        found = is_stuck(&all[i]) ? i : -1;
    return found < 0 ? 0 : found;
}

static int relevance(const struct process_dump *child)
{
    struct stack stack = child->count > 0 ? child->threads[0].stack : (struct stack){0};
    enum loader_state loader = stack_trim_to_loader_task(&stack);
    return is_stuck(child) ? 3 : loader == LOADER_BUSY ? 2 : loader == NOT_A_LOADER;
}

/* There may be room for only the first few. */
static int by_relevance(const void *left, const void *right)
{
    const struct process_dump *a = left, *b = right;
    int difference = relevance(b) - relevance(a);
    return difference ? difference : a->status.pid - b->status.pid;
}

/* Leaves out the trainer and its wrappers, unless they are stuck. Returns how many are left. */
static int keep_children(struct process_dump *all, int count, int trainer)
{
    bool is_above[MAX_PROCESSES] = {0};
    for (int i = trainer; (i = find_parent(all, count, i)) >= 0 && !is_above[i];)
        is_above[i] = true;
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (i != trainer && all[i].status.state != 'X' && (!is_above[i] || is_stuck(&all[i])))
            all[kept++] = all[i];
    qsort(all, (size_t)kept, sizeof *all, by_relevance);
    return kept;
}

json_t *stacks_dump_worker(const pid_t *processes, int count)
{
    if (count <= 0)
        return json_pack("{s:i, s:s, s:[], s:[]}", "pid", 0, "state", "gone", "threads",
                         "children");
    count = count < MAX_PROCESSES ? count : MAX_PROCESSES;
    struct arena arena = {0};
    struct process_dump *all = arena_alloc(&arena, (size_t)count, sizeof *all);
    for (int i = 0; i < count; i++) {
        all[i].status = process_status_read(&arena, processes[i]);
        read_threads(&arena, &all[i], 1, NULL);
    }
    int found = find_trainer(all, count);
    struct process_dump trainer = all[found];
    read_threads(&arena, &trainer, MAX_THREADS, NULL);
    if (trainer.status.state == 'R' && !trainer.problem)
        trainer.spins_in_place = spins_in_place(trainer.status.pid, trainer.threads[0].position);
    json_t *json = process_dump_to_json(&trainer, all, keep_children(all, count, found));
    arena_free(&arena);
    return json;
}

json_t *stacks_dump_main_thread(const pid_t *processes, int count, struct source_location printed)
{
    struct arena arena = {0};
    struct process_dump trainer = {.status = {.name = "", .state = 'X'}};
    /* Parents nearly always come first, so the data loaders need not be read. */
    for (int i = 0; i < count && i < MAX_PROCESSES && !trainer.is_python; i++) {
        struct process_dump process = {.status = process_status_read(&arena, processes[i])};
        read_threads(&arena, &process, 1, &printed);
        if (i == 0 || process.is_python)
            trainer = process;
    }
    json_t *json = process_dump_to_json(&trainer, NULL, 0);
    arena_free(&arena);
    return json;
}
