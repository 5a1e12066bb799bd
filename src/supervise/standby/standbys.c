#include "supervise/standby/standbys.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/shell_words.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/placement.h"
#include "rendezvous/member.h"
#include "supervise/memory.h"
#include "supervise/proctree.h"
#include "supervise/standby/shim.h"
#include "supervise/startup.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum {
    FAST_POLL_INTERVAL = 100,
    SLOW_POLL_INTERVAL = 2000,
    /* Workers are up once they have imported nothing for this long. */
    QUIET_TIME = 500,
    WORKERS_UP_TIMEOUT = 20000,
    LOW_MEMORY_RETRY_DELAY = 10000,
    REAP_TIMEOUT = 5000,
    /* More than PyTorch's imports take. A worker that is smaller shows that its own take less. */
    USUAL_STANDBY_BYTES = 512 << 20,
    MAX_MODULE_LIST_BYTES = 512 * 1024,
    /* Multiplied by the number of its standbys that have died. */
    RETRY_DELAY = 10000,
    MAX_DEATHS_COUNTED = 60,
    /* The shim gives up an import of its own accord well before this. */
    TAKEOVER_TIMEOUT = 10000,
    MAX_OOM_SCORE_ADJ = 1000,
};

#define NO_STANDBY_YET                                                                           \
    "no standby had been started yet; one follows once a worker has loaded Longboat's shim and " \
    "stopped importing"

enum standby_state {
    STANDBY_NONE,
    STANDBY_PREPARING,
    STANDBY_READY,
};

/* One local rank's pair of interpreters: the worker that runs the script, and its standby. */
struct standby_slot {
    struct standbys *standbys;
    struct shim shims[2];
    struct shim *worker, *standby; /* point into `shims`, and swap at a takeover */
    int rank;
    bool is_taking_over; /* the worker has not reported yet that it runs the script */

    enum standby_state state;
    char *command;                       /* the standby's, as shell words */
    char why_none[MAX_SHIM_LINE_LENGTH]; /* empty if nothing is wrong */
    millis retry_at;                     /* the earliest time for the next standby */
    int deaths;
};

struct standbys {
    const struct supervisor_state *supervisor;
    struct standby_slot *slots; /* by local rank */
    int count;
    int attempt;
    struct timer *timer;
    const struct plan *plan; /* NULL between attempts */
    bool is_spare;           /* this node has hints, and has run nothing since */
    millis plan_set_at, takeover_at;
    millis changed_at; /* when the import logs last grew */
    long long import_log_bytes;
    long long sent_bytes; /* of the module list */
    bool were_ready;
    bool has_warned;
    bool is_suspended;
};

/* One slot */

/* 0 if there is none. One that has been killed counts until it is reaped. */
static pid_t standby_pid(const struct standby_slot *slot)
{
    return slot->standby->process.pid;
}

static void set_state(struct standby_slot *slot, enum standby_state state)
{
    struct standbys *standbys = slot->standbys;
    slot->state = state;
    bool are_ready = true;
    for (int i = 0; i < standbys->count; i++)
        are_ready &= standbys->slots[i].state == STANDBY_READY;
    if (are_ready && !standbys->were_ready)
        events_add(standbys->supervisor->events, "standbys_ready",
                   json_pack("{si si}", "attempt", standbys->is_spare ? -1 : standbys->attempt,
                             "count", standbys->count));
    standbys->were_ready = are_ready;
}

/* Kills the standby, if there is one. */
static void drop_standby(struct standby_slot *slot, const char *why, millis retry_at)
{
    if (standby_pid(slot))
        process_kill_with_group(standby_pid(slot), standby_pid(slot));
    snprintf(slot->why_none, sizeof slot->why_none, "%s", why);
    slot->retry_at = retry_at;
    set_state(slot, STANDBY_NONE);
}

static void record_cold_start(struct standby_slot *slot, const char *why)
{
    events_add(slot->standbys->supervisor->events, "worker_started_cold",
               json_pack("{si si so}", "attempt", slot->standbys->attempt, "rank", slot->rank,
                         "why", json_text(why)));
    log_warning("rank %d starts cold: %s", slot->rank, why);
}

/* `missing` is empty if the standby had done all that it should. */
static void record_warm_start(struct standby_slot *slot, const char *missing)
{
    events_add(slot->standbys->supervisor->events, "worker_started_warm",
               json_pack("{si si so*}", "attempt", slot->standbys->attempt, "rank", slot->rank,
                         "why", *missing ? json_text(missing) : NULL));
    if (*missing)
        log_warning("rank %d starts only partly warm: %s", slot->rank, missing);
}

static void on_worker_message(void *context, enum shim_message message, const char *text)
{
    struct standby_slot *slot = context;
    if (message == SHIM_WARM)
        record_warm_start(slot, text);
    else if (message == SHIM_COLD)
        record_cold_start(slot, text);
    else
        return;
    slot->is_taking_over = false;
}

static void on_standby_message(void *context, enum shim_message message, const char *text)
{
    struct standby_slot *slot = context;
    if (slot->state == STANDBY_NONE)
        return;
    if (message == SHIM_UNFIT)
        drop_standby(slot, text, NEVER);
    else if (message == SHIM_READY)
        set_state(slot, STANDBY_READY);
    else if (message == SHIM_BUSY)
        set_state(slot, STANDBY_PREPARING);
}

static bool is_session(pid_t session, const void *wanted)
{
    return session == *(const pid_t *)wanted;
}

/* Has the OOM killer take a standby first. Unlike a priority, this can be put back without root. */
static void set_oom_score(pid_t pid, bool is_dispensable)
{
    struct arena arena = {0};
    const char *score = is_dispensable ? arena_printf(&arena, "%d", MAX_OOM_SCORE_ADJ)
                                       : file_read(&arena, "/proc/self/oom_score_adj", BUFSIZ);
    /* The interpreter may be the child of a wrapper. */
    struct process_list tree = proctree_list_sessions(&arena, is_session, &pid);
    for (int i = 0; score && i < tree.count; i++)
        file_write(arena_printf(&arena, "/proc/%d/oom_score_adj", (int)tree.items[i].pid), score,
                   false, 0);
    arena_free(&arena);
}

static void start_standby(struct standby_slot *slot, const struct plan *plan,
                          const struct worker_plan *worker)
{
    struct arena arena = {0};
    struct shim *standby = slot->standby;
    struct env own = plan_variables(&arena, plan, worker);
    struct env env = env_layer(&arena, &plan->spec->inherited, &own);
    startup_add_hooks(slot->standbys->supervisor, &env);
    struct worker_plan next = *worker;
    next.argv = worker->restart_argv;
    free(slot->command);
    slot->command = xstrdup(shell_words_join(&arena, &next.argv));
    standby->on_message = on_standby_message;
    if (shim_start(standby, slot->standbys->supervisor, &next, &env, SHIM_STANDBY)) {
        set_oom_score(standby->process.pid, true);
        proctree_set_apart(standby->process.pid, true);
        *slot->why_none = '\0';
        set_state(slot, STANDBY_PREPARING);
    } else {
        drop_standby(slot, arena_printf(&arena, "no standby could be started: %s", strerror(errno)),
                     clock_now() + RETRY_DELAY);
    }
    arena_free(&arena);
}

static void drop_standby_after_exit(struct standby_slot *slot, int wait_status)
{
    struct arena arena = {0};
    if (slot->deaths < MAX_DEATHS_COUNTED)
        slot->deaths++;
    drop_standby(
        slot,
        WIFSIGNALED(wait_status)
            ? arena_printf(&arena, "its standby was killed by %s",
                           signal_name(WTERMSIG(wait_status)))
            : arena_printf(&arena, "its standby exited with status %d", WEXITSTATUS(wait_status)),
        clock_now() + (millis)RETRY_DELAY * slot->deaths);
    arena_free(&arena);
}

static void note_standby_exit(struct standby_slot *slot, int wait_status)
{
    struct shim *standby = slot->standby;
    proctree_set_apart(standby->process.pid, false);
    kill(-standby->process.pid, SIGKILL);
    standby->process.pid = 0;
    shim_receive(standby);
    shim_disconnect(standby);
    worker_process_close_outputs(&standby->process);
    if (slot->state != STANDBY_NONE)
        drop_standby_after_exit(slot, wait_status);
}

/* It may not: the job's first start has no --restart-args, and DeepSpeed's --local_rank depends on
 * the other nodes. */
static bool has_command_of(const struct standby_slot *slot, const struct worker_plan *worker)
{
    struct arena arena = {0};
    bool is_same = text_equal(slot->command, shell_words_join(&arena, &worker->argv));
    arena_free(&arena);
    return is_same;
}

static bool take_over(struct standby_slot *slot, const struct worker_plan *worker,
                      const struct env *env)
{
    struct shim *standby = slot->standby;
    shim_receive(standby);
    if (slot->state == STANDBY_NONE)
        return false;
    if (!has_command_of(slot, worker)) {
        drop_standby(slot, "its standby was started with other arguments", 0);
        return false;
    }
    if (!shim_take_over(standby, env)) {
        drop_standby(slot, "its standby has just died", 0);
        return false;
    }
    proctree_set_apart(standby->process.pid, false);
    set_oom_score(standby->process.pid, false);
    standby->on_message = on_worker_message;
    slot->standby = slot->worker;
    slot->worker = standby;
    slot->state = STANDBY_NONE;
    return true;
}

/* Kills a standby that will not take over, so that the worker is started cold. */
static void check_takeover(struct standby_slot *slot, millis waited)
{
    pid_t pid = slot->worker->process.pid;
    struct process process;
    shim_receive(slot->worker);
    if (!slot->is_taking_over || !process_read(pid, &process) ||
        (process.state != 'T' && waited < TAKEOVER_TIMEOUT))
        return;
    log_warning("rank %d's standby %s; killing it", slot->rank,
                process.state == 'T' ? "is stopped" : "does not answer");
    process_kill_with_group(pid, pid);
}

/* When to start and drop standbys */

static long long file_size(const struct standbys *standbys, const char *name, int local_rank)
{
    struct arena arena = {0};
    struct stat status;
    bool exists =
        stat(shim_path(&arena, standbys->supervisor->spec, name, local_rank), &status) == 0;
    arena_free(&arena);
    return exists ? status.st_size : 0;
}

/* Preparing standbys any sooner would only slow the workers' own start. */
static bool workers_are_up(struct standbys *standbys, millis now)
{
    long long bytes = 0;
    for (int i = 0; i < standbys->count; i++)
        bytes += file_size(standbys, SHIM_IMPORT_LOG, i);
    if (bytes != standbys->import_log_bytes)
        standbys->changed_at = now;
    standbys->import_log_bytes = bytes;
    return now >= standbys->changed_at + QUIET_TIME ||
           now >= standbys->plan_set_at + WORKERS_UP_TIMEOUT;
}

/* What the job's first worker has loaded, for the spare nodes. */
static void send_modules(struct standbys *standbys)
{
    const struct generation *generation = standbys->plan->generation;
    long long bytes = generation->node_rank == 0 ? file_size(standbys, SHIM_MODULE_LIST, 0) : 0;
    if (bytes == 0 || bytes == standbys->sent_bytes)
        return;
    struct arena arena = {0};
    struct strlist names = strlist_split(
        &arena,
        file_read(&arena, shim_path(&arena, standbys->supervisor->spec, SHIM_MODULE_LIST, 0),
                  MAX_MODULE_LIST_BYTES),
        '\n');
    standbys->sent_bytes = bytes;
    member_send(
        standbys->supervisor->member,
        (struct message){.kind = MESSAGE_MODULES, .payload = strlist_join(&arena, &names, ",")});
    arena_free(&arena);
}

static void drop_for_memory(struct standbys *standbys, struct standby_slot *slot, millis now)
{
    if (!standbys->has_warned)
        log_warning("memory is short, so some workers have no standby for now");
    standbys->has_warned = true;
    drop_standby(slot, "memory is too short for a standby", now + LOW_MEMORY_RETRY_DELAY);
}

static long long likely_bytes(const struct standby_slot *slot)
{
    pid_t worker = slot->worker->process.pid;
    long long size = worker ? process_read_number(worker, "status", "RssAnon:") * 1024 : 0;
    return size > 0 && size < USUAL_STANDBY_BYTES ? size : USUAL_STANDBY_BYTES;
}

/* An interpreter that does not load the shim would run the script at once. So a worker must have
 * shown that it does: this slot's, or on a spare node another node's. */
static bool wants_standby(const struct standbys *standbys, int local_rank, millis now)
{
    const struct standby_slot *slot = &standbys->slots[local_rank];
    return !standby_pid(slot) && !slot->is_taking_over && now >= slot->retry_at &&
           (standbys->is_spare || file_size(standbys, SHIM_IMPORT_LOG, local_rank) > 0);
}

static void start_standbys(struct standbys *standbys, const struct plan *plan, millis now)
{
    long long free_bytes = memory_free_bytes();
    for (int i = 0; i < standbys->count; i++) {
        struct standby_slot *slot = &standbys->slots[i];
        if (slot->state != STANDBY_NONE && free_bytes < 0) {
            free_bytes += process_read_number(standby_pid(slot), "status", "RssAnon:") * 1024;
            drop_for_memory(standbys, slot, now);
        } else if (wants_standby(standbys, i, now) && free_bytes < likely_bytes(slot)) {
            drop_for_memory(standbys, slot, now);
        } else if (wants_standby(standbys, i, now)) {
            free_bytes -= likely_bytes(slot);
            start_standby(slot, plan, &plan->workers[i]);
        }
    }
}

/* A spare node has no ranks yet, so its standbys get those of a dry run. */
static void start_standbys_on_spare(struct standbys *standbys, millis now)
{
    const struct job_spec *spec = standbys->supervisor->spec;
    struct generation generation;
    struct error error;
    if (generation_open(&generation, spec, 0, &error)) {
        if (spec->rdzv.has_assigned_ranks)
            placement_for_dry_run(&generation, spec);
        struct plan *plan = plan_make(spec, standbys->supervisor->dirs, &generation, false);
        start_standbys(standbys, plan, now);
        plan_free(plan);
    }
    generation_close(&generation);
}

static void on_timer(void *context)
{
    struct standbys *standbys = context;
    millis now = clock_now();
    if (standbys->is_suspended)
        return;
    for (int i = 0; standbys->plan && i < standbys->count; i++)
        check_takeover(&standbys->slots[i], now - standbys->takeover_at);
    bool are_up = !standbys->plan || workers_are_up(standbys, now);
    if (standbys->plan && are_up) {
        send_modules(standbys);
        start_standbys(standbys, standbys->plan, now);
    } else if (standbys->is_spare) {
        start_standbys_on_spare(standbys, now);
    }
    bool is_steady =
        are_up && (standbys->were_ready || now >= standbys->plan_set_at + WORKERS_UP_TIMEOUT);
    timer_set(standbys->timer, now + (is_steady ? SLOW_POLL_INTERVAL : FAST_POLL_INTERVAL));
}

static const char *why_unsupported(const struct supervisor_state *supervisor)
{
    const struct job_spec *spec = supervisor->spec;
    if (!spec->command.is_python)
        return "the command is no Python script or module, or has Python ignore PYTHONPATH";
    if (!proctree_is_visible())
        return "they need /proc";
    if (strchr(spec->temp_dir, ':'))
        return "TMPDIR has a colon, which PYTHONPATH cannot hold";
    if (!supervisor->dirs->has_temp || !shim_install(spec))
        return arena_printf(spec->arena, "cannot write to %s", spec->temp_dir);
    return NULL;
}

struct standbys *standbys_open(const struct supervisor_state *supervisor)
{
    if (!supervisor->spec->standby.enabled)
        return NULL;
    const char *why = why_unsupported(supervisor);
    if (why) {
        log_warning("there will be no standbys, and workers start cold: %s", why);
        return NULL;
    }
    struct standbys *standbys = xcalloc(1, sizeof *standbys);
    *standbys = (struct standbys){.supervisor = supervisor,
                                  .count = supervisor->spec->workers,
                                  .timer = timer_new(supervisor->loop, on_timer, standbys)};
    standbys->slots = xcalloc((size_t)standbys->count, sizeof *standbys->slots);
    for (int i = 0; i < standbys->count; i++) {
        struct standby_slot *slot = &standbys->slots[i];
        slot->standbys = standbys;
        slot->worker = &slot->shims[0];
        slot->standby = &slot->shims[1];
        slot->worker->context = slot->standby->context = slot;
    }
    return standbys;
}

void standbys_disable(struct standbys *standbys)
{
    for (int i = 0; standbys && i < standbys->count; i++)
        drop_standby(&standbys->slots[i], "", NEVER);
}

static void close_slot(struct standby_slot *slot, millis deadline)
{
    int wait_status = 0;
    while (standby_pid(slot) && clock_now() < deadline) {
        if (waitpid(standby_pid(slot), &wait_status, WNOHANG) != 0)
            note_standby_exit(slot, wait_status);
        else
            proctree_await_child(FAST_POLL_INTERVAL);
    }
    if (standby_pid(slot))
        worker_process_close_outputs(&slot->standby->process);
    shim_disconnect(slot->worker);
    shim_disconnect(slot->standby);
}

void standbys_close(struct standbys *standbys)
{
    if (!standbys)
        return;
    millis deadline = clock_now() + REAP_TIMEOUT;
    standbys_disable(standbys);
    for (int i = 0; i < standbys->count; i++) {
        close_slot(&standbys->slots[i], deadline);
        free(standbys->slots[i].command);
    }
    /* A package may have started a process of its own on being imported. */
    if (proctree_has_children())
        proctree_kill(NULL, NULL);
    timer_free(standbys->timer);
    free(standbys->slots);
    free(standbys);
}

void standbys_set_hints(struct standbys *standbys, const char *modules)
{
    if (!standbys || standbys->plan)
        return;
    shim_write_hints(standbys->supervisor->spec, modules);
    standbys->is_spare = true;
    timer_set(standbys->timer, clock_now());
}

void standbys_set_plan(struct standbys *standbys, const struct plan *plan)
{
    if (!standbys)
        return;
    standbys->plan = plan;
    standbys->is_spare = false;
    if (!plan)
        return;
    standbys->plan_set_at = standbys->changed_at = clock_now();
    standbys->sent_bytes = 0;
    timer_set(standbys->timer, clock_now() + FAST_POLL_INTERVAL);
}

void standbys_suspend(struct standbys *standbys, bool is_suspended)
{
    if (!standbys)
        return;
    standbys->is_suspended = is_suspended;
    standbys->takeover_at = clock_now();
    timer_set(standbys->timer, clock_now() + FAST_POLL_INTERVAL);
}

struct worker_process standbys_start_worker(struct standbys *standbys,
                                            const struct worker_plan *worker, const struct env *env)
{
    struct standby_slot *slot = &standbys->slots[worker->local_rank];
    const struct plan *plan = standbys->plan;
    /* Nobody expects a standby at the job's first start. */
    bool is_quiet = plan->is_first && plan->generation->number == 0 && !*slot->why_none &&
                    !slot->worker->process.pid;
    standbys->attempt = plan->generation->number;
    standbys->takeover_at = clock_now();
    standbys->were_ready = false;
    shim_disconnect(slot->worker);
    slot->worker->process.pid = 0;
    slot->rank = worker->rank;
    slot->is_taking_over = take_over(slot, worker, env);
    if (slot->is_taking_over)
        return slot->worker->process;
    if (!is_quiet)
        record_cold_start(slot, *slot->why_none ? slot->why_none : NO_STANDBY_YET);
    slot->retry_at = 0;
    slot->worker->on_message = on_worker_message;
    if (!shim_start(slot->worker, standbys->supervisor, worker, env, SHIM_WORKER))
        return (struct worker_process){.pid = -1};
    return slot->worker->process;
}

void standbys_note_exit(struct standbys *standbys, pid_t pid, int wait_status)
{
    for (int i = 0; standbys && i < standbys->count; i++)
        if (standby_pid(&standbys->slots[i]) == pid)
            note_standby_exit(&standbys->slots[i], wait_status);
}

bool standbys_note_worker_exit(struct standbys *standbys, int local_rank, int wait_status)
{
    if (!standbys)
        return false;
    struct standby_slot *slot = &standbys->slots[local_rank];
    shim_receive(slot->worker);
    if (!slot->is_taking_over)
        return false;
    slot->is_taking_over = false;
    drop_standby_after_exit(slot, wait_status);
    return true;
}

long long standbys_memory_bytes(const struct standbys *standbys)
{
    if (!standbys)
        return 0;
    struct arena arena = {0};
    struct strlist pids = {0};
    for (int i = 0; i < standbys->count; i++)
        strlist_add(&arena, &pids, arena_printf(&arena, "%d", standby_pid(&standbys->slots[i])));
    long long bytes = 0;
    for (int i = 0, pid; i < pids.count; i++) {
        if (!text_to_int(pids.items[i], 1, INT_MAX, &pid))
            continue;
        bytes += process_read_number(pid, "status", "VmRSS:") * 1024;
        /* The interpreter may be the child of a wrapper. */
        const char *path = arena_printf(&arena, "/proc/%d/task/%d/children", pid, pid);
        struct strlist children = strlist_split(&arena, file_read(&arena, path, BUFSIZ), ' ');
        for (int child = 0; child < children.count; child++)
            strlist_add(&arena, &pids, children.items[child]);
    }
    arena_free(&arena);
    return bytes;
}

const char *standbys_state(const struct standbys *standbys, int local_rank)
{
    static const char *const names[] = {
        [STANDBY_NONE] = "none", [STANDBY_PREPARING] = "preparing", [STANDBY_READY] = "ready"};
    return standbys ? names[standbys->slots[local_rank].state] : NULL;
}
