#include "observe/stacks/stacks.h"

#include "base/clock.h"
#include "observe/stacks/dump.h"

#include <stdlib.h>
#include <string.h>

enum {
    MAX_PROCESSES = 256,
    MAX_THREADS = 64,
    LOOKS = 4,
    MAX_LOOKS = 50,
    PAUSE_MS = 3,
};

struct stack_sample stacks_sample(pid_t pid)
{
    struct stack_sample stack_sample = {0};
    struct python_process *process = python_process_open(pid);
    uint64_t thread;
    if (!process->problem && interpreter_threads(&process->interpreter, &thread, 1) > 0) {
        struct arena arena = {0};
        struct thread_stack read =
            interpreter_stack(&process->interpreter, &arena, thread, NAMES_ONLY);
        stack_sample = (struct stack_sample){read.is_read, read.position,
                                             stack_collective(read.stack) != NULL};
        arena_free(&arena);
    }
    python_process_close(process);
    return stack_sample;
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
    for (int look = 0; look < LOOKS; look++) {
        pause_briefly();
        if (stacks_sample(pid).position != position)
            return false;
    }
    return cpu_nanoseconds(pid) > before;
}

/* A thread that has lost the CPU in the middle of a call makes no sense until it runs again. */
static struct thread_stack read_patiently(const struct interpreter *python, struct arena *arena,
                                          uint64_t thread, int looks)
{
    struct thread_stack read = interpreter_stack(python, arena, thread, WITH_LINES);
    while (!read.is_read && --looks > 0) {
        pause_briefly();
        read = interpreter_stack(python, arena, thread, WITH_LINES);
    }
    return read;
}

/* With `printed`, it also finds the main thread's state. */
static void read_threads(struct arena *arena, struct portrait *portrait, int most,
                         const struct source_location *printed)
{
    struct python_process *process = python_process_open(portrait->facts.pid);
    portrait->is_python = process->is_python;
    portrait->problem = process->problem;
    portrait->count = 0;
    if (!process->problem) {
        uint64_t threads[MAX_THREADS];
        portrait->total = interpreter_threads(&process->interpreter, threads, most);
        portrait->count = portrait->total < most ? portrait->total : most;
        portrait->threads = arena_alloc(arena, (size_t)most, sizeof *portrait->threads);
        for (int i = 0; i < portrait->count; i++)
            portrait->threads[i] =
                read_patiently(&process->interpreter, arena, threads[i],
                               i == 0 && portrait->facts.state == 'R' ? MAX_LOOKS : 1);
        if (printed)
            portrait->main =
                main_thread_read(&process->interpreter, arena, portrait->facts.pid,
                                 portrait->count ? threads[0] : 0, portrait->threads, *printed);
        if (portrait->count > 0 && !portrait->threads[0].is_read)
            portrait->problem = "its stack could not be read";
        else if (portrait->count == 0 || portrait->threads[0].stack.count == 0)
            portrait->problem = "it runs no Python code";
    }
    python_process_close(process);
}

static bool is_stuck(const struct portrait *portrait)
{
    return strchr("TtD", portrait->facts.state) != NULL;
}

static int count_ancestors(const struct portrait *all, int count, int of)
{
    int ancestors = 0;
    for (int i = 0; i < count && ancestors < count; i++) {
        if (all[i].facts.pid == all[of].facts.parent) {
            ancestors++;
            of = i;
            i = -1;
        }
    }
    /* An orphan is no candidate while the leader has a Python process below it. */
    return of == 0 ? ancestors : count + ancestors;
}

/* The topmost Python process. Without one, a process that is stuck, or else the leader. */
static int find_trainer(const struct portrait *all, int count)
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

static int interest_in(const struct portrait *child)
{
    struct stack stack = child->count > 0 ? child->threads[0].stack : (struct stack){0};
    enum loader_state loader = stack_as_loader(&stack);
    return is_stuck(child) ? 3 : loader == LOADER_BUSY ? 2 : loader == NOT_A_LOADER;
}

/* There may be room for only the first few. */
static int by_interest(const void *left, const void *right)
{
    const struct portrait *a = left;
    const struct portrait *b = right;
    int difference = interest_in(b) - interest_in(a);
    return difference ? difference : a->facts.pid - b->facts.pid;
}

/* Leaves out the trainer and its wrappers, unless they are stuck. Returns how many are left. */
static int keep_children(struct portrait *all, int count, int trainer)
{
    bool is_above[MAX_PROCESSES] = {0};
    for (int i = 0, below = trainer; i < count; i++) {
        if (!is_above[i] && all[i].facts.pid == all[below].facts.parent) {
            is_above[i] = true;
            below = i;
            i = -1;
        }
    }
    int kept = 0;
    for (int i = 0; i < count; i++)
        if (i != trainer && all[i].facts.state != 'X' && (!is_above[i] || is_stuck(&all[i])))
            all[kept++] = all[i];
    qsort(all, (size_t)kept, sizeof *all, by_interest);
    return kept;
}

json_t *stacks_dump_worker(const pid_t *processes, int count)
{
    if (count <= 0)
        return json_pack("{s:i, s:s, s:[], s:[]}", "pid", 0, "state", "gone", "threads",
                         "children");
    count = count < MAX_PROCESSES ? count : MAX_PROCESSES;
    struct arena arena = {0};
    struct portrait *all = arena_alloc(&arena, (size_t)count, sizeof *all);
    for (int i = 0; i < count; i++) {
        all[i].facts = process_facts(&arena, processes[i]);
        read_threads(&arena, &all[i], 1, NULL);
    }
    int found = find_trainer(all, count);
    struct portrait trainer = all[found];
    read_threads(&arena, &trainer, MAX_THREADS, NULL);
    trainer.spins_in_place = trainer.facts.state == 'R' && !trainer.problem &&
                             spins_in_place(trainer.facts.pid, trainer.threads[0].position);
    json_t *json = portrait_json(&trainer, all, keep_children(all, count, found));
    arena_free(&arena);
    return json;
}

json_t *stacks_dump_main_thread(const pid_t *processes, int count, struct source_location printed)
{
    struct arena arena = {0};
    struct portrait trainer = {.facts = {.name = "", .state = 'X'}};
    /* Parents nearly always come first, so the data loaders need not be read. */
    for (int i = 0; i < count && i < MAX_PROCESSES && !trainer.is_python; i++) {
        struct portrait process = {.facts = process_facts(&arena, processes[i])};
        read_threads(&arena, &process, 1, &printed);
        if (i == 0 || process.is_python)
            trainer = process;
    }
    json_t *json = portrait_json(&trainer, NULL, 0);
    arena_free(&arena);
    return json;
}
