#include "supervise/stopping.h"

#include "base/buffer.h"
#include "base/text.h"
#include "supervise/proctree.h"
#include "supervise/reaping.h"

#include <signal.h>
#include <unistd.h>

enum {
    KILL_SLICE = 100,
    KILL_ROUND = 10,
    MAX_NAMED = 4,
};

/* Both frameworks raise in the middle of whatever a worker is doing, such as saving a checkpoint,
 * when one of its data loaders dies. They end with their worker anyway. */
static bool is_data_loader(const struct process *process)
{
    return text_equal(process->name, "pt_data_worker") ||
           (process->only_forked && process_has_library(process, "/libpaddle."));
}

static int position_in(const struct process_list *list, pid_t pid)
{
    for (int i = 0; i < list->count; i++)
        if (list->items[i].pid == pid)
            return i;
    return -1;
}

static bool parent_catches(const struct process_list *tree, const struct process *child, int signal)
{
    int parent = position_in(tree, child->parent);
    return parent >= 0 && process_catches(&tree->items[parent], signal);
}

void stopping_notify(const struct attempt *attempt, int signal)
{
    struct arena arena = {0};
    struct process_list tree = attempt_processes(attempt, &arena);
    struct bitset notified = {0};
    for (int i = 0; i < tree.count; i++) {
        const struct process *process = &tree.items[i];
        int owner = attempt_rank_of_session(attempt, process->session);
        if (owner >= 0 && process_catches(process, signal) &&
            !parent_catches(&tree, process, signal)) {
            kill(process->pid, signal);
            bitset_add(&notified, owner);
        }
    }
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i) && !bitset_has(&notified, i) &&
            !attempt->ends[i].is_helper)
            kill(attempt->workers[i].pid, signal);
    arena_free(&arena);
}

/* Signals their groups, which also reaches a child that is being forked just then, except for the
 * workers that are to be signalled `alone`. */
static void signal_running_workers(struct attempt *attempt, int signal, const struct bitset *alone,
                                   const struct bitset *left_out)
{
    for (int i = 0; i < attempt->started; i++) {
        if (!attempt_is_running(attempt, i) || bitset_has(left_out, i))
            continue;
        pid_t pid = attempt->workers[i].pid;
        kill(bitset_has(alone, i) ? pid : -pid, signal);
        attempt->ends[i].sent_signal = signal;
    }
}

void stopping_survey(struct attempt *attempt)
{
    struct process_list tree = attempt->at_stop = attempt_processes(attempt, &attempt->arena);
    attempt->spared = arena_alloc(&attempt->arena, (size_t)tree.count, sizeof *attempt->spared);
    for (int i = 0; i < tree.count; i++)
        attempt->spared[i] = is_data_loader(&tree.items[i]);
}

void stopping_survey_again(struct attempt *attempt, int local_rank, const struct process_list *tree)
{
    struct process_list old = attempt->at_stop, *new = &attempt->at_stop;
    const bool *was_spared = attempt->spared;
    pid_t session = attempt->workers[local_rank].pid;
    size_t most = (size_t)old.count + (size_t)tree->count;
    *new = (struct process_list){.items = arena_alloc(&attempt->arena, most, sizeof *new->items)};
    attempt->spared = arena_alloc(&attempt->arena, most, sizeof *attempt->spared);
    for (int i = 0; i < old.count; i++) {
        if (old.items[i].session == session)
            continue;
        attempt->spared[new->count] = was_spared[i];
        new->items[new->count++] = old.items[i];
    }
    for (int i = 0; i < tree->count; i++) {
        if (tree->items[i].session != session)
            continue;
        attempt->spared[new->count] = is_data_loader(&tree->items[i]);
        new->items[new->count++] = tree->items[i];
    }
}

void stopping_request(struct attempt *attempt, int signal, const struct bitset *deferred)
{
    struct process_list tree = attempt->at_stop;
    const bool *spared = attempt->spared;
    struct bitset with_loaders = {0};
    for (int i = 0; i < tree.count; i++)
        if (spared[i])
            bitset_add(&with_loaders, attempt_rank_of_session(attempt, tree.items[i].session));
    signal_running_workers(attempt, signal, &with_loaders, deferred);
    for (int i = 0; i < tree.count; i++) {
        const struct process *process = &tree.items[i];
        int owner = attempt_rank_of_session(attempt, process->session);
        if (owner < 0 || !attempt->ends[owner].sent_signal)
            continue;
        bool reached =
            attempt_is_running(attempt, owner) &&
            process->session == (bitset_has(&with_loaders, owner) ? process->pid : process->group);
        if (!reached && !spared[i] && !bitset_has(deferred, owner))
            kill(process->pid, signal);
        if (process->state == 'T')
            kill(process->pid, SIGCONT);
    }
}

void stopping_request_one(struct attempt *attempt, int local_rank, int signal)
{
    struct bitset others = {0};
    for (int i = 0; i < attempt->started; i++)
        if (i != local_rank)
            bitset_add(&others, i);
    stopping_request(attempt, signal, &others);
}

/* Without /proc, the workers' groups are all that is known of the tree. */
static void kill_groups_blindly(const struct attempt *attempt)
{
    for (int i = 0; i < attempt->started; i++)
        kill(-attempt->workers[i].pid, SIGKILL);
}

void stopping_kill(struct attempt *attempt)
{
    signal_running_workers(attempt, SIGKILL, &(struct bitset){0}, &(struct bitset){0});
    if (!proctree_is_visible())
        kill_groups_blindly(attempt);
    for (millis deadline = clock_now() + KILL_SLICE; clock_now() < deadline;) {
        proctree_kill_children();
        reap_children(attempt, false);
        if (!proctree_has_children())
            return;
        proctree_await_child(KILL_ROUND);
    }
    /* A process that is stuck in the kernel does not hand its children over. */
    proctree_signal(SIGKILL);
}

/* The signal that the worker of this process's session was sent, or 0. */
static int stop_signal_of(const struct attempt *attempt, const struct process *process)
{
    int owner = attempt_rank_of_session(attempt, process->session);
    return owner < 0 ? 0 : attempt->ends[owner].sent_signal;
}

/* What looked like a data loader may be a trainer too, so it is told once its parent is gone. */
static void signal_if_orphaned_loader(struct attempt *attempt, const struct process *process)
{
    int earlier = position_in(&attempt->at_stop, process->pid);
    if (earlier >= 0 && attempt->spared[earlier] && process->parent == getpid()) {
        attempt->spared[earlier] = false;
        kill(process->pid, stop_signal_of(attempt, process));
    }
}

/* A wrapper script may be gone at once, while the trainer behind it acts on our signal. */
static bool is_finishing(const struct attempt *attempt, const struct process *process)
{
    int signal = stop_signal_of(attempt, process);
    int earlier = position_in(&attempt->at_stop, process->pid);
    if (!signal || (earlier >= 0 && attempt->spared[earlier]))
        return false;
    /* A handler may well ignore the signal from then on, to protect its work. */
    return !process_ignores(earlier >= 0 ? &attempt->at_stop.items[earlier] : process, signal);
}

enum leftovers stopping_remains(struct attempt *attempt)
{
    if (!proctree_has_children())
        return LEFTOVERS_NONE;
    struct arena arena = {0};
    struct process_list tree = attempt_processes(attempt, &arena);
    enum leftovers remains = LEFTOVERS_RUNNING;
    for (int i = 0; i < tree.count; i++) {
        signal_if_orphaned_loader(attempt, &tree.items[i]);
        if (is_finishing(attempt, &tree.items[i]))
            remains = LEFTOVERS_FINISHING;
    }
    arena_free(&arena);
    return remains;
}

static const char *describe_processes(struct arena *arena)
{
    struct process_list tree = proctree_list(arena);
    struct buffer text = {0};
    for (int i = 0; i < tree.count && i < MAX_NAMED; i++)
        buffer_printf(&text, "%spid %d (%s%s)", i ? ", " : "", (int)tree.items[i].pid,
                      tree.items[i].name,
                      tree.items[i].state == 'D' ? ", stuck in the kernel" : "");
    if (tree.count > MAX_NAMED)
        buffer_printf(&text, " and %d more", tree.count - MAX_NAMED);
    return text.length ? buffer_finish(&text, arena) : "the workers' children";
}

const char *stopping_describe_survivors(struct attempt *attempt)
{
    struct bitset running = {0};
    for (int i = 0; i < attempt->started; i++)
        if (attempt_is_running(attempt, i) && attempt->ends[i].sent_signal != SIGKILL)
            bitset_add(&running, i);

    const char *ranks = roles_format_ranks(&attempt->arena, &attempt->generation->roles,
                                           attempt_format_ranks(attempt, &running));
    return ranks ? ranks : describe_processes(&attempt->arena);
}
