#include "supervise/shutdown.h"

#include "base/json.h"
#include "base/log.h"
#include "base/signals.h"
#include "supervise/background_read.h"
#include "supervise/worker_probe.h"

#include <signal.h>
#include <unistd.h>

enum {
    SAVE_POLL_INTERVAL = 10,
    STUCK_POLL_INTERVAL = 20,
    POLL_TIMEOUT = 1000,
    /* On a node with very many workers, the rest are first probed without their stacks. */
    FIRST_STACKS_TIME = 250,

    /* After a save: for the rename that follows, or for the next file of the same checkpoint. */
    SAVE_GAP_TIMEOUT = 100,
    /* After this many, the saves are taken for a loop, and the next gap is used at once. */
    MAX_SAVE_GAPS = 4,
    /* For a worker that was never seen saving, and whose stack cannot be read. */
    UNREADABLE_TIMEOUT = 200,
    /* For a save that waits in a collective, after a peer has died. */
    SAVE_COLLECTIVE_TIMEOUT = 1000,

    /* Its peer is dead, so there is little to wait for. */
    STUCK_COLLECTIVE_TIMEOUT = 60,
    /* For a call that is likely, but not known, to wait for a dead peer. */
    STUCK_SUSPECT_TIMEOUT = 3000,
    /* A session that uses less than one in this many parts of a core is only waiting. */
    IDLE_CPU_DIVISOR = 20,
};

/* A process in a worker's session. */
struct stopping_process {
    struct process process; /* as it was just before the signal */
    /* Both frameworks raise in the middle of whatever a worker is doing, such as saving, when one
     * of its data loaders dies. So a loader is signalled only once its parent is gone. */
    bool is_spared_loader;

    bool is_watched; /* in case it is stuck */
    bool ignores_signal;
    bool uses_nccl;
    bool has_moved; /* since the signal, and so its handler may have run */
    uint64_t position;
    millis active_at;           /* when it last did anything */
    struct session_usage usage; /* by then */
};

struct stopping_worker {
    struct stopping_process *processes;
    int process_count;

    bool is_deferred; /* its signal waits for its save */
    millis deferred_at;
    millis saving_at; /* when it was last seen saving, or 0 */
    bool is_in_gap;
    int gaps;
    uint64_t save_position;
    millis save_moved_at;
};

/* Probing the workers */

struct probe_set {
    struct worker_probe *probes;    /* which the threads write */
    struct worker_probe *fallbacks; /* the same as they were before, for those that are late */
    bool is_poll;
};

/* By local rank, the worker whose poll has not returned. It is not given a second thread. */
static _Atomic pid_t blocked_sessions[MAX_WORKERS];

static void run_probe(void *data, int index)
{
    struct probe_set *set = data;
    struct worker_probe *probe = &set->probes[index];
    if (!set->is_poll) {
        worker_probe_run(probe);
    } else if (atomic_exchange(&blocked_sessions[probe->local_rank], probe->session) !=
               probe->session) {
        worker_probe_run(probe);
        blocked_sessions[probe->local_rank] = 0;
    }
}

static struct stopping_process *find_process(const struct stopping_worker *worker, pid_t pid)
{
    for (int i = 0; i < worker->process_count; i++)
        if (worker->processes[i].process.pid == pid)
            return &worker->processes[i];
    return NULL;
}

static bool is_watched(const struct shutdown *shutdown, int local_rank)
{
    const struct stopping_worker *worker = &shutdown->workers[local_rank];
    for (int i = 0; shutdown->state->kills_stuck && i < worker->process_count; i++)
        if (worker->processes[i].is_watched)
            return true;
    return false;
}

static bool leader_ignores(const struct process *process, int signal)
{
    return process_ignores(process, signal) && process->pid == process->session;
}

/* One that the signal simply kills cannot be stuck, and a server saves from a thread. */
static bool may_get_stuck(const struct shutdown *shutdown, int local_rank,
                          const struct process *process)
{
    int signal = shutdown->state->signal;
    return shutdown->state->kills_stuck && !shutdown->attempt->ends[local_rank].is_helper &&
           (process_catches(process, signal) || leader_ignores(process, signal));
}

/* A worker that has been signalled saves for that reason, so its next signal does not wait. */
static bool may_defer(const struct attempt *attempt, int local_rank)
{
    const struct worker_end *end = &attempt->ends[local_rank];
    return attempt_is_running(attempt, local_rank) && !end->is_helper && !end->sent_signal;
}

static void choose_what_to_probe(const struct shutdown *shutdown, struct worker_probe *probe,
                                 bool is_poll)
{
    const struct stopping_worker *worker = &shutdown->workers[probe->local_rank];
    probe->before_signal = !is_poll || worker->is_deferred;
    probe->wants_saving = is_poll || may_defer(shutdown->attempt, probe->local_rank);
    if (!probe->wants_saving)
        probe->saving = (struct saving){.state = SAVING_NO};
    if (!is_poll)
        probe->reads_stacks_until = clock_now() + FIRST_STACKS_TIME;
    for (int i = 0; i < probe->process_count; i++) {
        struct process_probe *process = &probe->processes[i];
        const struct stopping_process *known = find_process(worker, process->process.pid);
        process->wants_stack = probe->before_signal
                                   ? may_get_stuck(shutdown, probe->local_rank, &process->process)
                                   : known && known->is_watched;
    }
}

static struct worker_probe make_fallback(struct arena *arena, const struct worker_probe *probe)
{
    struct worker_probe fallback = *probe;
    fallback.processes = arena_alloc(arena, (size_t)probe->process_count, sizeof *probe->processes);
    for (int i = 0; i < probe->process_count; i++)
        fallback.processes[i] = probe->processes[i];
    if (probe->process_count > 0 && probe->saving.state == SAVING_NO)
        fallback.saving.state = SAVING_UNKNOWN;
    return fallback;
}

/* A poll covers the workers that are deferred or watched; otherwise all are probed. */
static struct background_read *start_probes(const struct shutdown *shutdown, bool is_poll)
{
    const struct attempt *attempt = shutdown->attempt;
    struct background_read *batch = background_read_new();
    struct arena *arena = &batch->arena;
    struct process_list tree = attempt_processes(attempt, arena);
    struct probe_set *set = arena_alloc(arena, 1, sizeof *set);
    *set = (struct probe_set){
        .probes = arena_alloc(arena, (size_t)attempt->started, sizeof *set->probes),
        .fallbacks = arena_alloc(arena, (size_t)attempt->started, sizeof *set->fallbacks),
        .is_poll = is_poll,
    };
    int count = 0;
    for (int i = 0; i < attempt->started; i++) {
        if (is_poll && !shutdown->workers[i].is_deferred && !is_watched(shutdown, i))
            continue;
        worker_probe_init(&set->probes[count], arena, attempt, &tree, i);
        choose_what_to_probe(shutdown, &set->probes[count], is_poll);
        set->fallbacks[count] = make_fallback(arena, &set->probes[count]);
        count++;
    }
    batch->data = set;
    batch->read_item = run_probe;
    /* A worker that is gone needs no thread, and a restart should not wait for one to run. */
    background_read_start(batch, count, tree.count);
    return batch;
}

static const struct worker_probe *probe_result(const struct background_read *batch, int index)
{
    const struct probe_set *set = batch->data;
    bool is_complete = batch->states[index] == READ_DONE && set->probes[index].is_complete;
    return is_complete ? &set->probes[index] : &set->fallbacks[index];
}

/* Signalling a worker */

/* Only these are signalled, so that a program which a handler starts in order to save is not. */
static void record_processes(struct shutdown *shutdown, const struct worker_probe *probe)
{
    struct stopping_worker *worker = &shutdown->workers[probe->local_rank];
    worker->process_count = probe->process_count;
    worker->processes = arena_alloc(&shutdown->attempt->arena, (size_t)probe->process_count,
                                    sizeof *worker->processes);
    for (int i = 0; i < probe->process_count; i++) {
        const struct process_probe *probed = &probe->processes[i];
        worker->processes[i] = (struct stopping_process){
            .process = probed->process,
            .is_spared_loader = probed->is_data_loader,
            .is_watched = !worker->is_deferred && probed->wants_stack && !probed->is_data_loader,
            .ignores_signal = leader_ignores(&probed->process, shutdown->state->signal),
            .uses_nccl = probed->uses_nccl,
            .position = probed->stack.position,
            .active_at = clock_now(),
        };
    }
}

/* Signalling the group also reaches a child that is being forked just then. */
static void signal_session(struct shutdown *shutdown, int local_rank)
{
    struct attempt *attempt = shutdown->attempt;
    const struct stopping_worker *worker = &shutdown->workers[local_rank];
    pid_t leader = attempt->workers[local_rank].pid;
    int signal = shutdown->state->signal;
    bool is_running = attempt_is_running(attempt, local_rank);
    bool has_loaders = false;
    for (int i = 0; i < worker->process_count; i++)
        has_loaders |= worker->processes[i].is_spared_loader;
    if (is_running) {
        kill(has_loaders ? leader : -leader, signal);
        attempt->ends[local_rank].sent_signal = signal;
    }
    for (int i = 0; i < worker->process_count; i++) {
        const struct process *process = &worker->processes[i].process;
        bool was_reached = is_running && (has_loaders ? process->pid : process->group) == leader;
        if (!was_reached && !worker->processes[i].is_spared_loader)
            kill(process->pid, signal);
    }
}

static void signal_unless_deferred(struct shutdown *shutdown, const struct worker_probe *probe)
{
    const struct attempt *attempt = shutdown->attempt;
    int local_rank = probe->local_rank;
    record_processes(shutdown, probe);
    /* What a worker has left by exiting on its own is cleared later, as leftovers. */
    if (!attempt_is_running(attempt, local_rank) && !attempt->ends[local_rank].sent_signal)
        return;
    if (!shutdown->workers[local_rank].is_deferred)
        signal_session(shutdown, local_rank);
    for (int i = 0; i < probe->process_count; i++)
        if (probe->processes[i].process.state == 'T')
            kill(probe->processes[i].process.pid, SIGCONT);
}

/* Deferring the signal during a save */

static void announce_deferral(const struct shutdown *shutdown, int local_rank, const char *evidence)
{
    struct attempt *attempt = shutdown->attempt;
    const struct worker_plan *plan = &attempt->plan->workers[local_rank];
    int signal = shutdown->state->signal;
    sections_set_signal_waits(plan->heartbeat, true);
    events_add(attempt->supervisor->events, "signal_deferred",
               json_pack("{si si si so}", "attempt", attempt->generation->number, "rank",
                         plan->rank, "signal", signal, "why", json_text(evidence)));
    log_info("%s is saving (%s); its %s waits for that, within %g s (--shutdown-timeout)",
             attempt_worker_name(attempt, local_rank), evidence, signal_name(signal),
             clock_seconds(attempt->supervisor->spec->lifecycle.shutdown_timeout));
}

/* Returns whether the signal must wait. */
static bool track_save(struct shutdown *shutdown, const struct worker_probe *probe)
{
    struct stopping_worker *worker = &shutdown->workers[probe->local_rank];
    const struct saving *saving = &probe->saving;
    millis now = clock_now();
    if (saving->state == SAVING_UNKNOWN)
        return worker->saving_at || now - worker->deferred_at < UNREADABLE_TIMEOUT;
    if (saving->state == SAVING_NO) {
        worker->is_in_gap = true;
        return worker->saving_at && worker->gaps < MAX_SAVE_GAPS &&
               now - worker->saving_at < SAVE_GAP_TIMEOUT;
    }
    if (!worker->saving_at)
        announce_deferral(shutdown, probe->local_rank, saving->evidence);
    if (!worker->saving_at || saving->position != worker->save_position)
        worker->save_moved_at = now;
    worker->save_position = saving->position;
    worker->saving_at = now;
    worker->gaps += worker->is_in_gap;
    worker->is_in_gap = false;
    return !shutdown->state->has_lost_peer || !saving->in_collective ||
           now - worker->save_moved_at < SAVE_COLLECTIVE_TIMEOUT;
}

static void check_deferred_worker(struct shutdown *shutdown, const struct worker_probe *probe)
{
    if (track_save(shutdown, probe))
        return;
    shutdown->workers[probe->local_rank].is_deferred = false;
    signal_unless_deferred(shutdown, probe);
    sections_set_signal_waits(shutdown->attempt->plan->workers[probe->local_rank].heartbeat, false);
}

/* Killing stuck processes */

/* A long call looks the same whether or not it will return, so without a reason to suspect it the
 * process keeps its grace time. On a GPU, any call that needs a result may spin on a collective. */
static millis stuck_timeout(const struct shutdown *shutdown, const struct stopping_process *watched,
                            const struct process_probe *probed)
{
    const struct job_spec *spec = shutdown->attempt->supervisor->spec;
    bool wants_speed = spec->standby.enabled || spec->health.hang_timeout;
    bool is_suspect = shutdown->state->fault == FAULT_HANG ||
                      (wants_speed && probed->process.state == 'R' && watched->uses_nccl);
    millis timeout = spec->lifecycle.stuck_timeout;
    if (timeout == NEVER && is_suspect)
        timeout = STUCK_SUSPECT_TIMEOUT;
    return probed->stack.in_collective ? clock_earlier(timeout, STUCK_COLLECTIVE_TIMEOUT) : timeout;
}

static bool is_stuck(const struct shutdown *shutdown, struct stopping_process *watched,
                     const struct process_probe *probed, const struct worker_probe *probe)
{
    millis now = clock_now(), idle_time = now - watched->active_at;
    bool is_due = idle_time >= stuck_timeout(shutdown, watched, probed);
    bool moved = probed->stack.known ? probed->stack.position != watched->position
                                     : !watched->ignores_signal;
    bool wrote = probe->usage.written_bytes != watched->usage.written_bytes;
    /* NCCL, and CUDA behind it, spin while they wait. */
    bool computed =
        !watched->uses_nccl &&
        (probe->usage.cpu_time - watched->usage.cpu_time) * IDLE_CPU_DIVISOR > idle_time;
    watched->has_moved |= moved && !watched->ignores_signal;
    watched->position = probed->stack.position;
    if (moved || wrote || (is_due && (computed || saving_is_independent(&probe->saving)))) {
        watched->active_at = now;
        watched->usage = probe->usage;
        return false;
    }
    return is_due && (!watched->has_moved || probed->stack.in_collective);
}

static void kill_stuck(struct shutdown *shutdown, int local_rank, struct stopping_process *watched,
                       bool in_collective)
{
    struct attempt *attempt = shutdown->attempt;
    const char *how = watched->ignores_signal ? "is idle, and ignores"
                      : in_collective ? "is stuck in a collective, and cannot finish acting on"
                                      : "is stuck in a call, and has not moved since";
    log_warning("%s %s %s; killing it (--stuck-timeout)", attempt_worker_name(attempt, local_rank),
                how, signal_name(shutdown->state->signal));
    kill(watched->process.pid, SIGKILL);
    watched->is_watched = false;
    if (watched->process.pid == attempt->workers[local_rank].pid)
        attempt->ends[local_rank].sent_signal = SIGKILL;
}

static const struct process_probe *find_probed(const struct worker_probe *probe, pid_t pid)
{
    for (int i = 0; i < probe->process_count; i++)
        if (probe->processes[i].process.pid == pid)
            return &probe->processes[i];
    return NULL;
}

static void check_watched_worker(struct shutdown *shutdown, const struct worker_probe *probe)
{
    const struct attempt *attempt = shutdown->attempt;
    const struct stopping_worker *worker = &shutdown->workers[probe->local_rank];
    for (int i = 0; i < worker->process_count; i++) {
        struct stopping_process *watched = &worker->processes[i];
        const struct process_probe *probed = find_probed(probe, watched->process.pid);
        /* The leader may have been reaped since the probe. */
        if (!probed || (watched->process.pid == probe->session &&
                        !attempt_is_running(attempt, probe->local_rank)))
            watched->is_watched = false;
        else if (watched->is_watched && probe->is_complete &&
                 is_stuck(shutdown, watched, probed, probe))
            kill_stuck(shutdown, probe->local_rank, watched, probed->stack.in_collective);
    }
}

/* Polling */

bool shutdown_is_deferring(const struct shutdown *shutdown)
{
    for (int i = 0; shutdown->workers && i < shutdown->attempt->started; i++)
        if (shutdown->workers[i].is_deferred)
            return true;
    return false;
}

bool shutdown_is_watching(const struct shutdown *shutdown)
{
    for (int i = 0; shutdown->workers && i < shutdown->attempt->started; i++)
        if (is_watched(shutdown, i))
            return true;
    return false;
}

static void stop_polling(struct shutdown *shutdown)
{
    background_read_release(shutdown->poll);
    shutdown->poll = NULL;
    timer_set(shutdown->timer, NEVER);
}

/* Polls take at most half of the time, however many workers there are. */
static void schedule_poll(struct shutdown *shutdown)
{
    millis now = clock_now(), last_duration = now - shutdown->polled_at;
    if (shutdown_is_deferring(shutdown))
        timer_set(shutdown->timer, now + clock_later(SAVE_POLL_INTERVAL, last_duration));
    else if (shutdown_is_watching(shutdown))
        timer_set(shutdown->timer, now + clock_later(STUCK_POLL_INTERVAL, last_duration));
}

static void on_poll_done(void *context)
{
    struct shutdown *shutdown = context;
    for (int i = 0; i < shutdown->poll->count; i++) {
        const struct worker_probe *probe = probe_result(shutdown->poll, i);
        if (shutdown->workers[probe->local_rank].is_deferred)
            check_deferred_worker(shutdown, probe);
        else if (shutdown->state->kills_stuck)
            check_watched_worker(shutdown, probe);
    }
    stop_polling(shutdown);
    schedule_poll(shutdown);
}

static void on_timer(void *context)
{
    struct shutdown *shutdown = context;
    shutdown->polled_at = clock_now();
    shutdown->poll = start_probes(shutdown, true);
    background_read_notify(shutdown->poll, shutdown->attempt->supervisor->loop, POLL_TIMEOUT,
                           on_poll_done, shutdown);
}

void shutdown_signal(struct shutdown *shutdown)
{
    struct attempt *attempt = shutdown->attempt;
    stop_polling(shutdown);
    if (!shutdown->workers)
        shutdown->workers =
            arena_alloc(&attempt->arena, (size_t)attempt->started, sizeof *shutdown->workers);
    /* The first signal depends on this probe, so the loop waits for it, for a bounded time. */
    struct background_read *batch = start_probes(shutdown, false);
    background_read_wait(batch, attempt_wait_limit(attempt));
    for (int i = 0; i < attempt->started; i++) {
        const struct worker_probe *probe = probe_result(batch, i);
        struct stopping_worker *worker = &shutdown->workers[i];
        if (may_defer(attempt, i)) {
            worker->deferred_at = clock_now();
            worker->is_deferred = track_save(shutdown, probe);
            /* However it ends from now on, it was being stopped. */
            attempt->ends[i].sent_signal = shutdown->state->signal;
        }
        signal_unless_deferred(shutdown, probe);
    }
    background_read_release(batch);
    shutdown->polled_at = clock_now();
    schedule_poll(shutdown);
}

void shutdown_kill(struct shutdown *shutdown)
{
    struct attempt *attempt = shutdown->attempt;
    stop_polling(shutdown);
    /* Without /proc, the groups of the workers that have exited are all that is known of them. */
    bool kills_all_groups = !proctree_is_visible();
    for (int i = 0; i < attempt->started; i++) {
        if (attempt_is_running(attempt, i) || kills_all_groups)
            kill(-attempt->workers[i].pid, SIGKILL);
        if (attempt_is_running(attempt, i))
            attempt->ends[i].sent_signal = SIGKILL;
    }
}

/* Returns whether the process is acting on our signal. A wrapper script may be gone at once, while
 * the trainer behind it does. */
static bool check_leftover(struct shutdown *shutdown, const struct process *process)
{
    int local_rank = attempt_rank_of_session(shutdown->attempt, process->session);
    int signal = local_rank < 0 ? 0 : shutdown->attempt->ends[local_rank].sent_signal;
    if (!signal)
        return false;
    struct stopping_process *known =
        shutdown->workers ? find_process(&shutdown->workers[local_rank], process->pid) : NULL;
    if (known && known->is_spared_loader) {
        if (process->parent != getpid())
            return false;
        /* What looked like a data loader may be a trainer too. */
        known->is_spared_loader = false;
        kill(process->pid, signal);
    }
    /* A handler may well ignore the signal from then on, to protect its work. */
    return !process_ignores(known ? &known->process : process, signal);
}

enum leftovers shutdown_check_leftovers(struct shutdown *shutdown)
{
    if (!proctree_has_children())
        return LEFTOVERS_NONE;
    struct arena arena = {0};
    struct process_list tree = attempt_processes(shutdown->attempt, &arena);
    enum leftovers leftovers = LEFTOVERS_RUNNING;
    for (int i = 0; i < tree.count; i++)
        if (check_leftover(shutdown, &tree.items[i]))
            leftovers = LEFTOVERS_FINISHING;
    arena_free(&arena);
    return leftovers;
}

void shutdown_reset(struct shutdown *shutdown)
{
    stop_polling(shutdown);
    shutdown->workers = NULL;
}

void shutdown_init(struct shutdown *shutdown, struct attempt *attempt,
                   const struct runner_attempt_state *state)
{
    *shutdown =
        (struct shutdown){.attempt = attempt,
                          .state = state,
                          .timer = timer_new(attempt->supervisor->loop, on_timer, shutdown)};
}

void shutdown_close(struct shutdown *shutdown)
{
    shutdown_reset(shutdown);
    timer_free(shutdown->timer);
}
