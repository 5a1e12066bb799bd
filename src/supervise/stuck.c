#include "supervise/stuck.h"

#include "base/files.h"
#include "base/log.h"
#include "base/signals.h"
#include "base/text.h"
#include "observe/stacks/stacks.h"
#include "supervise/saving.h"

#include <signal.h>

enum {
    LOOK_INTERVAL = 20,
    /* Its peer is dead, so there is little to wait for. */
    COLLECTIVE_PATIENCE = 60,
    /* For a call that is likely, but not known, to wait for a dead peer. */
    SUSPECT_PATIENCE = 3000,
    /* A session that uses less than this share of a core is only waiting. */
    IDLE_SHARE = 20,
    GLIMPSE_TRIES = 3,
};

/* Of a whole session, since a child may do the saving. */
struct effort {
    millis cpu_time;
    long long written;
};

struct survivor {
    struct process process;
    int local_rank;
    bool ignores;
    bool uses_nccl;
    bool has_moved; /* since the signal, and so its handler may have run */
    struct stack_sample stack_sample;
    millis since;         /* when it last did anything */
    struct effort effort; /* by then */
};

static struct effort effort_of(const struct process_list *tree, pid_t session)
{
    struct effort effort = {0};
    for (int i = 0; i < tree->count; i++) {
        if (tree->items[i].session != session)
            continue;
        effort.cpu_time += tree->items[i].cpu_time;
        effort.written += process_read_number(tree->items[i].pid, "io", "wchar:");
    }
    return effort;
}

/* One that is stuck in the kernel could block whoever reads its memory. */
static struct stack_sample glimpse_of(const struct process *process)
{
    struct stack_sample stack_sample = {0};
    for (int i = 0; i < GLIMPSE_TRIES && !stack_sample.known && process->state != 'D'; i++)
        stack_sample = stacks_sample(process->pid);
    return stack_sample;
}

/* Every CUDA build of PyTorch loads libnccl, used or not. Its NCCL groups have threads with these
 * names from 2.4 on, and NCCL itself maps shared memory. Paddle loads the library on first use. */
static bool uses_nccl(const struct process *process)
{
    struct arena arena = {0};
    struct strlist threads = process_threads(&arena, process->pid);
    bool has_thread = false;
    for (int i = 0; i < threads.count && !has_thread; i++) {
        const char *name = file_read(
            &arena,
            arena_printf(&arena, "/proc/%d/task/%s/comm", (int)process->pid, threads.items[i]),
            sizeof process->name);
        has_thread = name && (text_starts(name, "pt_nccl_") || text_starts(name, "NCCL"));
    }
    arena_free(&arena);
    if (has_thread || process_has_library(process, "/dev/shm/nccl-"))
        return true;
    return process_has_library(process, "/libpaddle.") && process_has_library(process, "libnccl") &&
           process_has_library(process, "/dev/nvidia") && !process_has_library(process, "libtorch");
}

/* NCCL, and CUDA behind it, spin while they wait. */
static bool is_computing(const struct survivor *survivor, struct effort effort, millis now)
{
    millis used = effort.cpu_time - survivor->effort.cpu_time;
    return used * IDLE_SHARE > now - survivor->since && !survivor->uses_nccl;
}

/* A long call looks the same whether or not it will return, so without a reason to suspect it the
 * survivor keeps its grace time. On a GPU, any call that needs a result may spin on a collective.
 */
static millis patience_with(const struct stuck_watch *watch, const struct survivor *survivor)
{
    const struct job_spec *spec = watch->attempt->supervisor->spec;
    if (spec->lifecycle.stuck_timeout != NEVER)
        return spec->lifecycle.stuck_timeout;
    bool wants_speed = spec->standby.enabled || spec->health.hang_timeout;
    bool is_suspect = watch->follows_hang ||
                      (wants_speed && survivor->process.state == 'R' && survivor->uses_nccl);
    return is_suspect ? SUSPECT_PATIENCE : NEVER;
}

/* Returns how it is stuck, or NULL. */
static const char *examine(struct survivor *survivor, struct effort effort, millis timeout,
                           millis now)
{
    struct stack_sample stack_sample = glimpse_of(&survivor->process);
    bool moved = stack_sample.known ? stack_sample.position != survivor->stack_sample.position
                                    : !survivor->ignores;
    bool is_due =
        now - survivor->since >=
        (stack_sample.in_collective ? clock_earlier(timeout, COLLECTIVE_PATIENCE) : timeout);
    survivor->has_moved |= moved && !survivor->ignores;
    survivor->stack_sample = stack_sample;
    if (moved || effort.written != survivor->effort.written ||
        (is_due && is_computing(survivor, effort, now))) {
        survivor->since = now;
        survivor->effort = effort;
        return NULL;
    }
    if (!is_due || (survivor->has_moved && !stack_sample.in_collective))
        return NULL;
    return survivor->ignores            ? "is idle, and ignores"
           : stack_sample.in_collective ? "is stuck in a collective, and cannot finish acting on"
                                        : "is stuck in a call, and has not moved since";
}

static void put_down(struct stuck_watch *watch, struct survivor *survivor, const char *how)
{
    struct attempt *attempt = watch->attempt;
    int local_rank = survivor->local_rank;
    log_warning("%s %s %s; killing it (--stuck-timeout)",
                role_rank_name(&attempt->arena, attempt->plan->workers[local_rank].role_rank), how,
                signal_name(watch->signal));
    kill(survivor->process.pid, SIGKILL);
    if (survivor->process.pid == attempt->workers[local_rank].pid)
        attempt->ends[local_rank].sent_signal = SIGKILL;
}

static bool still_lives(struct survivor *survivor, const struct process_list *tree)
{
    for (int i = 0; i < tree->count; i++) {
        if (tree->items[i].pid == survivor->process.pid) {
            survivor->process = tree->items[i];
            return true;
        }
    }
    return false;
}

static bool is_saving(const struct stuck_watch *watch, const struct process_list *tree,
                      const struct survivor *survivor)
{
    struct saving saving = saving_look(watch->attempt, tree, survivor->local_rank, true);
    return saving.answer == SAVING_YES && !saving.in_collective;
}

static void look(void *context)
{
    struct stuck_watch *watch = context;
    struct arena arena = {0};
    struct process_list tree = attempt_processes(watch->attempt, &arena);
    for (int i = watch->count - 1; i >= 0; i--) {
        struct survivor *survivor = &watch->survivors[i];
        bool lives = still_lives(survivor, &tree);
        const char *how = lives ? examine(survivor, effort_of(&tree, survivor->process.session),
                                          patience_with(watch, survivor), clock_now())
                                : NULL;
        if (how && is_saving(watch, &tree, survivor)) {
            survivor->since = clock_now();
            how = NULL;
        }
        if (how)
            put_down(watch, survivor, how);
        if (how || !lives)
            *survivor = watch->survivors[--watch->count];
    }
    arena_free(&arena);
    timer_set(watch->timer, watch->count > 0 ? clock_now() + LOOK_INTERVAL : NEVER);
}

static void add_survivors(struct stuck_watch *watch, const struct bitset *local_ranks)
{
    struct attempt *attempt = watch->attempt;
    millis now = clock_now();
    struct survivor *survivors = arena_alloc(
        &attempt->arena, (size_t)watch->count + (size_t)attempt->at_stop.count, sizeof *survivors);
    for (int i = 0; i < watch->count; i++)
        survivors[i] = watch->survivors[i];
    watch->survivors = survivors;
    for (int i = 0; i < attempt->at_stop.count; i++) {
        const struct process *process = &attempt->at_stop.items[i];
        struct survivor survivor = {.process = *process,
                                    .local_rank =
                                        attempt_rank_of_session(attempt, process->session),
                                    .since = now};
        survivor.ignores =
            process_ignores(process, watch->signal) && process->pid == process->session;
        /* A server saves from a thread of its own. */
        if (survivor.local_rank < 0 || !bitset_has(local_ranks, survivor.local_rank) ||
            attempt->spared[i] || attempt->ends[survivor.local_rank].is_helper ||
            (!survivor.ignores && !process_catches(process, watch->signal)))
            continue;
        survivor.stack_sample = glimpse_of(process);
        survivor.uses_nccl = process->state != 'D' && uses_nccl(process);
        watch->survivors[watch->count++] = survivor;
    }
    timer_set(watch->timer, watch->count > 0 ? now + LOOK_INTERVAL : NEVER);
}

void stuck_watch_begin(struct stuck_watch *watch, int signal, bool follows_hang,
                       const struct bitset *deferred)
{
    struct bitset signalled = {0};
    stuck_watch_end(watch);
    if (!watch->attempt->supervisor->spec->lifecycle.stuck_timeout)
        return;
    watch->signal = signal;
    watch->follows_hang = follows_hang;
    for (int i = 0; i < watch->attempt->started; i++)
        if (!bitset_has(deferred, i))
            bitset_add(&signalled, i);
    add_survivors(watch, &signalled);
}

void stuck_watch_add(struct stuck_watch *watch, int local_rank)
{
    struct bitset one = {0};
    bitset_add(&one, local_rank);
    if (watch->signal)
        add_survivors(watch, &one);
}

void stuck_watch_end(struct stuck_watch *watch)
{
    watch->count = watch->signal = 0;
    timer_set(watch->timer, NEVER);
}

void stuck_watch_init(struct stuck_watch *watch, struct attempt *attempt)
{
    *watch = (struct stuck_watch){attempt, timer_new(attempt->supervisor->loop, look, watch)};
}

void stuck_watch_close(struct stuck_watch *watch)
{
    timer_free(watch->timer);
}
