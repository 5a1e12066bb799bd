#include "supervise/stopping.h"

#include "base/buffer.h"
#include "base/text.h"
#include "supervise/proctree.h"
#include "supervise/reaping.h"

#include <signal.h>

enum {
    KILL_SLICE = 100,
    KILL_ROUND = 10,
    MOST_NAMED = 4,
};

/* The local rank of the worker that leads `session`, or -1. Wrappers such as timeout(1) start a
 * process group of their own, but stay in the session. */
static int leader_of(const struct attempt *attempt, pid_t session)
{
    for (int i = 0; i < attempt->started; i++)
        if (attempt->workers[i].pid == session)
            return i;
    return -1;
}

static bool is_workers_session(pid_t session, const void *attempt)
{
    return leader_of(attempt, session) >= 0;
}

/* Both frameworks raise in the middle of whatever a worker is doing, such as saving a checkpoint,
 * when one of its data loaders dies. They end with their worker anyway. */
static bool is_data_loader(const struct process *process)
{
    return text_equal(process->name, "pt_data_worker") ||
           (process->only_forked && process_has_library(process, "/libpaddle."));
}

static bool parent_catches(const struct process_list *tree, const struct process *child, int signal)
{
    for (int i = 0; i < tree->count; i++)
        if (tree->items[i].pid == child->parent)
            return process_catches(&tree->items[i], signal);
    return false;
}

void stopping_notify(const struct attempt *attempt, int signal)
{
    struct arena arena = {0};
    struct process_list tree = proctree_list_sessions(&arena, is_workers_session, attempt);
    struct bitset notified = {0};
    for (int i = 0; i < tree.count; i++) {
        const struct process *process = &tree.items[i];
        int owner = leader_of(attempt, process->session);
        if (owner >= 0 && process_catches(process, signal) &&
            !parent_catches(&tree, process, signal)) {
            kill(process->pid, signal);
            bitset_add(&notified, owner);
        }
    }
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i) && !bitset_has(&notified, i))
            kill(attempt->workers[i].pid, signal);
    arena_free(&arena);
}

/* Signals their groups, which also reaches a child that is being forked just then, except for the
 * workers that are to be signalled `alone`. */
static void signal_running_workers(struct attempt *attempt, int signal, const struct bitset *alone)
{
    for (int i = 0; i < attempt->started; i++) {
        if (!attempt_is_running(attempt, i))
            continue;
        pid_t pid = attempt->workers[i].pid;
        kill(bitset_has(alone, i) ? pid : -pid, signal);
        attempt->ends[i].sent_signal = signal;
    }
}

void stopping_request(struct attempt *attempt, int signal)
{
    /* Listed first, or a program that a signal handler starts to save with would be hit too. */
    struct arena arena = {0};
    struct process_list tree = proctree_list_sessions(&arena, is_workers_session, attempt);
    bool *spared = arena_alloc(&arena, (size_t)tree.count, sizeof *spared);
    struct bitset with_loaders = {0};
    for (int i = 0; i < tree.count; i++)
        if ((spared[i] = is_data_loader(&tree.items[i])))
            bitset_add(&with_loaders, leader_of(attempt, tree.items[i].session));
    signal_running_workers(attempt, signal, &with_loaders);
    for (int i = 0; i < tree.count; i++) {
        const struct process *process = &tree.items[i];
        int owner = leader_of(attempt, process->session);
        if (owner < 0 || !attempt->ends[owner].sent_signal)
            continue;
        bool reached =
            attempt_is_running(attempt, owner) &&
            process->session == (bitset_has(&with_loaders, owner) ? process->pid : process->group);
        if (!reached && !spared[i])
            kill(process->pid, signal);
        if (process->state == 'T')
            kill(process->pid, SIGCONT);
    }
    arena_free(&arena);
}

/* Without /proc, the workers' groups are all that is known of the tree. */
static void kill_groups_blindly(const struct attempt *attempt)
{
    for (int i = 0; i < attempt->started; i++)
        kill(-attempt->workers[i].pid, SIGKILL);
}

void stopping_kill(struct attempt *attempt)
{
    signal_running_workers(attempt, SIGKILL, &(struct bitset){0});
    if (!proctree_is_visible())
        kill_groups_blindly(attempt);
    for (millis deadline = clock_now() + KILL_SLICE; clock_now() < deadline;) {
        proctree_kill_children();
        reap_children(attempt);
        if (!proctree_has_children())
            return;
        proctree_await_child(KILL_ROUND);
    }
    /* A process that is stuck in the kernel does not hand its children over. */
    proctree_signal(SIGKILL);
}

/* A shell that wraps the trainer dies of our signal at once, while the trainer acts on it. */
static bool is_finishing(const struct attempt *attempt, const struct process *process)
{
    int owner = leader_of(attempt, process->session);
    if (owner < 0 || is_data_loader(process))
        return false;
    const struct worker_end *end = &attempt->ends[owner];
    return end->sent_signal && worker_failed(end) && !process_ignores(process, end->sent_signal);
}

enum remains stopping_remains(const struct attempt *attempt)
{
    if (!proctree_has_children())
        return REMAINS_NONE;
    struct arena arena = {0};
    struct process_list tree = proctree_list_sessions(&arena, is_workers_session, attempt);
    enum remains remains = REMAINS_STRAYS;
    for (int i = 0; i < tree.count; i++)
        if (is_finishing(attempt, &tree.items[i]))
            remains = REMAINS_FINISHING;
    arena_free(&arena);
    return remains;
}

static const char *describe_processes(struct arena *arena)
{
    struct process_list tree = proctree_list(arena);
    struct buffer text = {0};
    for (int i = 0; i < tree.count && i < MOST_NAMED; i++)
        buffer_printf(&text, "%spid %d (%s%s)", i ? ", " : "", (int)tree.items[i].pid,
                      tree.items[i].name,
                      tree.items[i].state == 'D' ? ", stuck in the kernel" : "");
    if (tree.count > MOST_NAMED)
        buffer_printf(&text, " and %d more", tree.count - MOST_NAMED);
    return text.length ? buffer_finish(&text, arena) : "the workers' children";
}

const char *stopping_describe_survivors(struct attempt *attempt)
{
    struct bitset running = {0};
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i) && attempt->ends[i].sent_signal != SIGKILL)
            bitset_add(&running, i);
    struct role_counts roles = spec_roles(attempt->context->spec);
    const char *ranks =
        roles_name_ranks(&attempt->arena, &roles, attempt_format_ranks(attempt, &running));
    return ranks ? ranks : describe_processes(&attempt->arena);
}
