#include "observe/stacks/stacks.h"

#include "base/clock.h"
#include "observe/stacks/dump.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_PROCESSES = 256,
    MAX_THREADS = 64,
    SPIN_SAMPLES = 4,
    MAX_MAIN_THREAD_TRIES = 50,
    PAUSE_MS = 3,
};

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

static void pause_briefly(void)
{
    struct timespec pause = clock_span(PAUSE_MS);
    nanosleep(&pause, NULL);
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
        pause_briefly();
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
        pause_briefly();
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

static int count_ancestors(const struct process_dump *all, int count, int of)
{
    int ancestors = 0;
    for (int i = 0; i < count && ancestors < count; i++) {
        if (all[i].status.pid == all[of].status.parent) {
            ancestors++;
            of = i;
            i = -1;
        }
    }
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
    const struct process_dump *a = left;
    const struct process_dump *b = right;
    int difference = relevance(b) - relevance(a);
    return difference ? difference : a->status.pid - b->status.pid;
}

/* Leaves out the trainer and its wrappers, unless they are stuck. Returns how many are left. */
static int keep_children(struct process_dump *all, int count, int trainer)
{
    bool is_above[MAX_PROCESSES] = {0};
    for (int i = 0, below = trainer; i < count; i++) {
        if (!is_above[i] && all[i].status.pid == all[below].status.parent) {
            is_above[i] = true;
            below = i;
            i = -1;
        }
    }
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
