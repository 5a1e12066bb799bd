#include "supervise/standby/standbys.h"

#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/placement.h"
#include "supervise/memory.h"
#include "supervise/proctree.h"
#include "supervise/standby/place.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>

enum {
    QUICK_LOOK = 100,
    SLOW_LOOK = 2000,
    /* Workers are up once they have imported nothing for this long. */
    QUIET_TIME = 500,
    MAX_WAIT = 20000,
    PAUSE_WHILE_SHORT = 10000,
    MAX_BURIAL = 5000,
    /* More than PyTorch's imports take. A worker that is smaller shows that its own take less. */
    USUAL_SIZE = 512 << 20,
    MAX_LIST = 512 * 1024,
};

#define SHORT_OF_MEMORY "memory is too short for a standby"

struct standbys {
    const struct supervisor_state *supervisor;
    struct place *places;
    int count;
    struct timer *timer;
    const struct plan *plan; /* NULL between attempts */
    bool is_spare;           /* it has hints, and has run nothing since */
    millis followed_at, changed_at, called_at;
    long long recipe_bytes, shared_bytes;
    bool were_ready;
    bool has_warned;
    bool is_suspended;
    struct standbys_listener listener;
};

static void on_change(void *context)
{
    struct standbys *standbys = context;
    bool are_ready = true;
    for (int i = 0; i < standbys->count; i++)
        are_ready &= standbys->places[i].state == STANDBY_READY;
    if (are_ready && !standbys->were_ready) {
        standbys->listener.on_ready(standbys->listener.context);
        events_add(standbys->supervisor->events, "standbys_ready",
                   json_pack("{si si}", "attempt",
                             standbys->is_spare ? -1 : standbys->places->attempt, "count",
                             standbys->count));
    }
    standbys->were_ready = are_ready;
}

static long long size_of(const struct standbys *standbys, const char *name, int local_rank)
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
        bytes += size_of(standbys, "recipe", i);
    if (bytes != standbys->recipe_bytes)
        standbys->changed_at = now;
    standbys->recipe_bytes = bytes;
    return now >= standbys->changed_at + QUIET_TIME || now >= standbys->followed_at + MAX_WAIT;
}

static void share_modules(struct standbys *standbys)
{
    const struct generation *generation = standbys->plan->generation;
    long long bytes = generation->node_rank == 0 ? size_of(standbys, "modules", 0) : 0;
    if (bytes == 0 || bytes == standbys->shared_bytes)
        return;
    struct arena arena = {0};
    struct strlist names = strlist_split(
        &arena,
        file_read(&arena, shim_path(&arena, standbys->supervisor->spec, "modules", 0), MAX_LIST),
        '\n');
    standbys->shared_bytes = bytes;
    standbys->listener.share(standbys->listener.context, strlist_join(&arena, &names, ","));
    arena_free(&arena);
}

static void give_up_for_memory(struct standbys *standbys, struct place *place, millis now)
{
    if (!standbys->has_warned)
        log_warning("memory is short, so some workers have no standby for now");
    standbys->has_warned = true;
    place_give_up(place, SHORT_OF_MEMORY, now + PAUSE_WHILE_SHORT);
}

static long long likely_size(const struct place *place)
{
    pid_t worker = place->shims[place->live].process.pid;
    long long size = worker ? process_read_number(worker, "status", "RssAnon:") * 1024 : 0;
    return size > 0 && size < USUAL_SIZE ? size : USUAL_SIZE;
}

/* An interpreter that does not load the shim would run the script at once. So a worker must have
 * shown that it does: this place's, or for a spare another node's. */
static bool wants_standby(const struct standbys *standbys, int local_rank, millis now)
{
    const struct place *place = &standbys->places[local_rank];
    return !place_standby(place) && !place->is_taking_over && now >= place->not_before &&
           (standbys->is_spare || size_of(standbys, "recipe", local_rank) > 0);
}

static void prepare(struct standbys *standbys, const struct plan *plan, millis now)
{
    long long spare = memory_to_spare();
    for (int i = 0; i < standbys->count; i++) {
        struct place *place = &standbys->places[i];
        if (place->state != STANDBY_NONE && spare < 0) {
            spare += process_read_number(place_standby(place), "status", "RssAnon:") * 1024;
            give_up_for_memory(standbys, place, now);
        } else if (wants_standby(standbys, i, now) && spare < likely_size(place)) {
            give_up_for_memory(standbys, place, now);
        } else if (wants_standby(standbys, i, now)) {
            spare -= likely_size(place);
            place_prepare(place, plan, &plan->workers[i]);
        }
    }
}

/* Its place in the job is not known yet, so that of a dry run will have to do. */
static void prepare_on_spare(struct standbys *standbys, millis now)
{
    const struct job_spec *spec = standbys->supervisor->spec;
    struct generation generation;
    struct error error;
    if (generation_open(&generation, spec, 0, &error)) {
        if (spec->rdzv.has_assigned_ranks)
            placement_for_dry_run(&generation, spec);
        struct plan *plan = plan_make(spec, standbys->supervisor->dirs, &generation, false);
        prepare(standbys, plan, now);
        plan_free(plan);
    }
    generation_close(&generation);
}

static void look(void *context)
{
    struct standbys *standbys = context;
    millis now = clock_now();
    if (standbys->is_suspended)
        return;
    for (int i = 0; standbys->plan && i < standbys->count; i++)
        place_watch_takeover(&standbys->places[i], now - standbys->called_at);
    bool are_up = !standbys->plan || workers_are_up(standbys, now);
    if (standbys->plan && are_up) {
        share_modules(standbys);
        prepare(standbys, standbys->plan, now);
    } else if (standbys->is_spare) {
        prepare_on_spare(standbys, now);
    }
    if (standbys->plan && standbys->were_ready)
        standbys->listener.on_ready(standbys->listener.context);
    bool is_settled = are_up && (standbys->were_ready || now >= standbys->followed_at + MAX_WAIT);
    timer_set(standbys->timer, now + (is_settled ? SLOW_LOOK : QUICK_LOOK));
}

static const char *find_obstacle(const struct supervisor_state *context)
{
    const struct job_spec *spec = context->spec;
    if (!spec->command.is_python)
        return "the command is no Python script or module, or has Python ignore PYTHONPATH";
    if (!proctree_is_visible())
        return "they need /proc";
    if (strchr(spec->temp_dir, ':'))
        return "TMPDIR has a colon, which PYTHONPATH cannot hold";
    if (!context->dirs->has_temp || !shim_install(spec))
        return arena_printf(spec->arena, "cannot write to %s", spec->temp_dir);
    return NULL;
}

struct standbys *standbys_open(const struct supervisor_state *context)
{
    const char *obstacle = context->spec->standby.enabled ? find_obstacle(context) : NULL;
    if (obstacle)
        log_warning("there will be no standbys, and workers start cold: %s", obstacle);
    if (obstacle || !context->spec->standby.enabled)
        return NULL;
    struct standbys *standbys = xcalloc(1, sizeof *standbys);
    *standbys = (struct standbys){.supervisor = context,
                                  .count = context->spec->workers,
                                  .timer = timer_new(context->loop, look, standbys)};
    standbys->places = xcalloc((size_t)standbys->count, sizeof *standbys->places);
    for (int i = 0; i < standbys->count; i++) {
        standbys->places[i] = (struct place){context, on_change, standbys};
        place_init(&standbys->places[i]);
    }
    return standbys;
}

void standbys_dismiss(struct standbys *standbys)
{
    for (int i = 0; standbys && i < standbys->count; i++)
        place_give_up(&standbys->places[i], "", NEVER);
}

static void bury(struct place *place, millis deadline)
{
    int wait_status = 0;
    while (place_standby(place) && clock_now() < deadline) {
        if (waitpid(place_standby(place), &wait_status, WNOHANG) != 0)
            place_note_standby_exit(place, wait_status);
        else
            proctree_await_child(QUICK_LOOK);
    }
}

void standbys_close(struct standbys *standbys)
{
    if (!standbys)
        return;
    millis deadline = clock_now() + MAX_BURIAL;
    standbys_dismiss(standbys);
    for (int i = 0; i < standbys->count; i++) {
        bury(&standbys->places[i], deadline);
        place_close(&standbys->places[i]);
    }
    timer_free(standbys->timer);
    free(standbys->places);
    free(standbys);
}

void standbys_report_to(struct standbys *standbys, struct standbys_listener listener)
{
    if (standbys)
        standbys->listener = listener;
}

bool standbys_are_ready(const struct standbys *standbys)
{
    return standbys && standbys->were_ready;
}

void standbys_take_hints(struct standbys *standbys, const char *modules)
{
    if (!standbys || standbys->plan)
        return;
    shim_write_hints(standbys->supervisor->spec, modules);
    standbys->is_spare = true;
    timer_set(standbys->timer, clock_now());
}

void standbys_follow(struct standbys *standbys, const struct plan *plan)
{
    if (!standbys)
        return;
    standbys->plan = plan;
    standbys->is_spare = false;
    if (!plan)
        return;
    standbys->followed_at = standbys->changed_at = clock_now();
    standbys->shared_bytes = 0;
    timer_set(standbys->timer, clock_now() + QUICK_LOOK);
}

void standbys_suspend(struct standbys *standbys, bool is_suspended)
{
    if (!standbys)
        return;
    standbys->is_suspended = is_suspended;
    standbys->called_at = clock_now();
    timer_set(standbys->timer, clock_now() + QUICK_LOOK);
}

struct newborn standbys_start_worker(struct standbys *standbys, const struct worker_plan *worker,
                                     const struct env *env)
{
    struct place *place = &standbys->places[worker->local_rank];
    const struct plan *plan = standbys->plan;
    /* Nobody expects a standby at the job's first start. */
    bool is_quiet = plan->is_first && plan->generation->number == 0 && !*place->why_none &&
                    !place->shims[place->live].process.pid;
    place->attempt = plan->generation->number;
    standbys->called_at = clock_now();
    standbys->were_ready = false;
    return place_start_worker(place, worker, env, is_quiet);
}

void standbys_note_exit(struct standbys *standbys, pid_t pid, int wait_status)
{
    for (int i = 0; standbys && i < standbys->count; i++)
        if (place_standby(&standbys->places[i]) == pid)
            place_note_standby_exit(&standbys->places[i], wait_status);
}

bool standbys_died_taking_over(struct standbys *standbys, int local_rank, int wait_status)
{
    return standbys && place_died_taking_over(&standbys->places[local_rank], wait_status);
}

json_t *standbys_memory(const struct standbys *standbys)
{
    if (!standbys)
        return json_null();
    struct arena arena = {0};
    struct strlist pids = {0};
    for (int i = 0; i < standbys->count; i++)
        strlist_add(&arena, &pids, arena_printf(&arena, "%d", place_standby(&standbys->places[i])));
    json_int_t bytes = 0;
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
    return json_integer(bytes);
}

const char *standbys_state(const struct standbys *standbys, int local_rank)
{
    static const char *const names[] = {
        [STANDBY_NONE] = "none", [STANDBY_PREPARING] = "preparing", [STANDBY_READY] = "ready"};
    return standbys ? names[standbys->places[local_rank].state] : NULL;
}
