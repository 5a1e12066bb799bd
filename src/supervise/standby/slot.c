#include "supervise/standby/slot.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/signals.h"
#include "supervise/proctree.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

enum {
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

static void set_state(struct standby_slot *slot, enum standby_state state)
{
    slot->state = state;
    slot->on_change(slot->context);
}

static void record_cold_start(struct standby_slot *slot, const char *why)
{
    events_add(slot->supervisor->events, "worker_started_cold",
               json_pack("{si si so}", "attempt", slot->attempt, "rank", slot->rank, "why",
                         json_text(why)));
    log_warning("rank %d starts cold: %s", slot->rank, why);
}

/* `missing` is empty if the standby had done all that it should. */
static void record_warm_start(struct standby_slot *slot, const char *missing)
{
    events_add(slot->supervisor->events, "worker_started_warm",
               json_pack("{si si so*}", "attempt", slot->attempt, "rank", slot->rank, "why",
                         *missing ? json_text(missing) : NULL));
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
        slot_drop_standby(slot, text, NEVER);
    else if (message == SHIM_READY)
        set_state(slot, STANDBY_READY);
    else if (message == SHIM_BUSY)
        set_state(slot, STANDBY_PREPARING);
}

void slot_init(struct standby_slot *slot, const struct supervisor_state *supervisor,
               loop_callback *on_change, void *context)
{
    *slot = (struct standby_slot){.supervisor = supervisor,
                                  .on_change = on_change,
                                  .context = context,
                                  .shims = {{.context = slot}, {.context = slot}},
                                  .worker = &slot->shims[0],
                                  .standby = &slot->shims[1]};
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

void slot_start_standby(struct standby_slot *slot, const struct plan *plan,
                        const struct worker_plan *worker)
{
    struct arena arena = {0};
    struct shim *standby = slot->standby;
    struct env own = plan_variables(&arena, plan, worker);
    struct env env = env_layer(&arena, &plan->spec->inherited, &own);
    standby->on_message = on_standby_message;
    if (shim_start(standby, slot->supervisor, worker, &env, SHIM_STANDBY)) {
        set_oom_score(standby->process.pid, true);
        proctree_set_standby(standby->process.pid, true);
        *slot->why_none = '\0';
        set_state(slot, STANDBY_PREPARING);
    } else {
        slot_drop_standby(slot,
                          arena_printf(&arena, "no standby could be started: %s", strerror(errno)),
                          clock_now() + RETRY_DELAY);
    }
    arena_free(&arena);
}

void slot_drop_standby(struct standby_slot *slot, const char *why, millis retry_at)
{
    if (slot_standby_pid(slot))
        process_kill_with_group(slot_standby_pid(slot), slot_standby_pid(slot));
    snprintf(slot->why_none, sizeof slot->why_none, "%s", why);
    slot->retry_at = retry_at;
    set_state(slot, STANDBY_NONE);
}

static void drop_standby_after_exit(struct standby_slot *slot, int wait_status)
{
    struct arena arena = {0};
    if (slot->deaths < MAX_DEATHS_COUNTED)
        slot->deaths++;
    slot_drop_standby(
        slot,
        WIFSIGNALED(wait_status)
            ? arena_printf(&arena, "its standby was killed by %s",
                           signal_name(WTERMSIG(wait_status)))
            : arena_printf(&arena, "its standby exited with status %d", WEXITSTATUS(wait_status)),
        clock_now() + (millis)RETRY_DELAY * slot->deaths);
    arena_free(&arena);
}

void slot_note_standby_exit(struct standby_slot *slot, int wait_status)
{
    struct shim *standby = slot->standby;
    proctree_set_standby(standby->process.pid, false);
    kill(-standby->process.pid, SIGKILL);
    standby->process.pid = 0;
    shim_receive(standby);
    shim_disconnect(standby);
    worker_process_close_outputs(&standby->process);
    if (slot->state != STANDBY_NONE)
        drop_standby_after_exit(slot, wait_status);
}

static bool take_over(struct standby_slot *slot, const struct env *env)
{
    struct shim *standby = slot->standby;
    shim_receive(standby);
    if (slot->state == STANDBY_NONE)
        return false;
    if (!shim_take_over(standby, env)) {
        slot_drop_standby(slot, "its standby has just died", 0);
        return false;
    }
    proctree_set_standby(standby->process.pid, false);
    set_oom_score(standby->process.pid, false);
    standby->on_message = on_worker_message;
    slot->standby = slot->worker;
    slot->worker = standby;
    slot->state = STANDBY_NONE;
    return true;
}

struct worker_process slot_start_worker(struct standby_slot *slot, const struct worker_plan *worker,
                                        const struct env *env, bool quiet)
{
    shim_disconnect(slot->worker);
    slot->worker->process.pid = 0;
    slot->rank = worker->rank;
    slot->is_taking_over = take_over(slot, env);
    if (slot->is_taking_over)
        return slot->worker->process;
    if (!quiet)
        record_cold_start(slot, *slot->why_none ? slot->why_none : NO_STANDBY_YET);
    slot->retry_at = 0;
    slot->worker->on_message = on_worker_message;
    if (!shim_start(slot->worker, slot->supervisor, worker, env, SHIM_WORKER))
        return (struct worker_process){.pid = -1};
    return slot->worker->process;
}

void slot_check_takeover(struct standby_slot *slot, millis waited)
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

bool slot_note_worker_exit(struct standby_slot *slot, int wait_status)
{
    shim_receive(slot->worker);
    if (!slot->is_taking_over)
        return false;
    slot->is_taking_over = false;
    drop_standby_after_exit(slot, wait_status);
    return true;
}

void slot_close(struct standby_slot *slot)
{
    if (slot_standby_pid(slot))
        worker_process_close_outputs(&slot->standby->process);
    for (size_t i = 0; i < COUNT_OF(slot->shims); i++)
        shim_disconnect(&slot->shims[i]);
}
