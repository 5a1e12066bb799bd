#include "supervise/standby/place.h"

#include "base/files.h"
#include "base/json.h"
#include "base/log.h"
#include "base/signals.h"
#include "base/text.h"
#include "supervise/proctree.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>

enum {
    /* Times the number of its standbys that have died. */
    PAUSE_AFTER_DEATH = 10000,
    MAX_DEATHS_COUNTED = 60,
    /* The shim gives up an import of its own accord well before this. */
    MAX_TAKEOVER = 10000,
    LIKELIEST_VICTIM = 1000,
};

#define NONE_YET                                                                                 \
    "no standby had been started yet; one follows once a worker has loaded Longboat's shim and " \
    "stopped importing"

static struct shim *standby_of(struct place *place)
{
    return &place->shims[!place->live];
}

static void enter(struct place *place, enum standby_state state)
{
    place->state = state;
    place->on_change(place->owner);
}

static void tell_of_cold_start(struct place *place, const char *why)
{
    events_add(place->supervisor->events, "worker_started_cold",
               json_pack("{si si so}", "attempt", place->attempt, "rank", place->rank, "why",
                         json_text(why)));
    log_warning("rank %d starts cold: %s", place->rank, why);
}

/* `shortfall` is empty if the standby had done all that it should. */
static void tell_of_warm_start(struct place *place, const char *shortfall)
{
    events_add(place->supervisor->events, "worker_started_warm",
               json_pack("{si si so*}", "attempt", place->attempt, "rank", place->rank, "why",
                         *shortfall ? json_text(shortfall) : NULL));
    if (*shortfall)
        log_warning("rank %d starts only partly warm: %s", place->rank, shortfall);
}

static void hear_from_worker(void *context, const char *word, const char *rest)
{
    struct place *place = context;
    if (text_equal(word, "warm"))
        tell_of_warm_start(place, rest);
    else if (text_equal(word, "cold"))
        tell_of_cold_start(place, rest);
    else
        return;
    place->is_taking_over = false;
}

static void hear_from_standby(void *context, const char *word, const char *rest)
{
    struct place *place = context;
    if (place->state == STANDBY_NONE)
        return;
    if (text_equal(word, "unfit"))
        place_give_up(place, rest, NEVER);
    else if (text_equal(word, "ready") || text_equal(word, "busy"))
        enter(place, text_equal(word, "ready") ? STANDBY_READY : STANDBY_PREPARING);
}

void place_init(struct place *place)
{
    for (size_t i = 0; i < COUNT_OF(place->shims); i++)
        place->shims[i].context = place;
}

static bool is_session(pid_t session, const void *wanted)
{
    return session == *(const pid_t *)wanted;
}

/* Unlike a priority, this can be put back without root. */
static void set_oom_score(pid_t pid, bool is_dispensable)
{
    struct arena arena = {0};
    const char *score = is_dispensable ? arena_printf(&arena, "%d", LIKELIEST_VICTIM)
                                       : file_read(&arena, "/proc/self/oom_score_adj", BUFSIZ);
    /* The interpreter may be the child of a wrapper. */
    struct process_list tree = proctree_list_sessions(&arena, is_session, &pid);
    for (int i = 0; score && i < tree.count; i++)
        file_write(arena_printf(&arena, "/proc/%d/oom_score_adj", (int)tree.items[i].pid), score,
                   false, 0);
    arena_free(&arena);
}

void place_prepare(struct place *place, const struct plan *plan, const struct worker_plan *worker)
{
    struct arena arena = {0};
    struct shim *standby = standby_of(place);
    struct env own = plan_variables(&arena, plan, worker);
    struct env env = env_layer(&arena, &plan->spec->inherited, &own);
    standby->hear = hear_from_standby;
    if (shim_start(standby, place->supervisor, worker, &env, SHIM_STANDBY)) {
        set_oom_score(standby->process.pid, true);
        proctree_exempt(standby->process.pid, true);
        *place->why_none = '\0';
        enter(place, STANDBY_PREPARING);
    } else {
        place_give_up(place,
                      arena_printf(&arena, "no standby could be started: %s", strerror(errno)),
                      clock_now() + PAUSE_AFTER_DEATH);
    }
    arena_free(&arena);
}

void place_give_up(struct place *place, const char *why, millis not_before)
{
    if (place_standby(place))
        process_kill_with_group(place_standby(place), place_standby(place));
    snprintf(place->why_none, sizeof place->why_none, "%s", why);
    place->not_before = not_before;
    enter(place, STANDBY_NONE);
}

static void give_up_for_exit(struct place *place, int wait_status)
{
    struct arena arena = {0};
    place->deaths += place->deaths < MAX_DEATHS_COUNTED;
    place_give_up(
        place,
        WIFSIGNALED(wait_status)
            ? arena_printf(&arena, "its standby was killed by %s",
                           signal_name(WTERMSIG(wait_status)))
            : arena_printf(&arena, "its standby exited with status %d", WEXITSTATUS(wait_status)),
        clock_now() + (millis)PAUSE_AFTER_DEATH * place->deaths);
    arena_free(&arena);
}

void place_note_standby_exit(struct place *place, int wait_status)
{
    struct shim *standby = standby_of(place);
    proctree_exempt(standby->process.pid, false);
    kill(-standby->process.pid, SIGKILL);
    standby->process.pid = 0;
    shim_listen(standby);
    shim_hang_up(standby);
    newborn_close_outputs(&standby->process);
    if (place->state != STANDBY_NONE)
        give_up_for_exit(place, wait_status);
}

static bool take_over(struct place *place, const struct env *env)
{
    struct shim *standby = standby_of(place);
    shim_listen(standby);
    if (place->state == STANDBY_NONE)
        return false;
    if (!shim_take_over(standby, env)) {
        place_give_up(place, "its standby has just died", 0);
        return false;
    }
    proctree_exempt(standby->process.pid, false);
    set_oom_score(standby->process.pid, false);
    standby->hear = hear_from_worker;
    place->live = !place->live;
    place->state = STANDBY_NONE;
    return true;
}

struct newborn place_start_worker(struct place *place, const struct worker_plan *worker,
                                  const struct env *env, bool quiet)
{
    struct shim *live = &place->shims[place->live];
    shim_hang_up(live);
    live->process.pid = 0;
    place->rank = worker->rank;
    place->is_taking_over = take_over(place, env);
    if (place->is_taking_over)
        return place->shims[place->live].process;
    if (!quiet)
        tell_of_cold_start(place, *place->why_none ? place->why_none : NONE_YET);
    place->not_before = 0;
    live->hear = hear_from_worker;
    return shim_start(live, place->supervisor, worker, env, SHIM_WORKER)
               ? live->process
               : (struct newborn){.pid = -1};
}

void place_watch_takeover(struct place *place, millis waited)
{
    pid_t pid = place->shims[place->live].process.pid;
    struct process process;
    shim_listen(&place->shims[place->live]);
    if (!place->is_taking_over || !process_read(pid, &process) ||
        (process.state != 'T' && waited < MAX_TAKEOVER))
        return;
    log_warning("rank %d's standby %s; killing it", place->rank,
                process.state == 'T' ? "is stopped" : "does not answer");
    process_kill_with_group(pid, pid);
}

bool place_died_taking_over(struct place *place, int wait_status)
{
    shim_listen(&place->shims[place->live]);
    if (!place->is_taking_over)
        return false;
    place->is_taking_over = false;
    give_up_for_exit(place, wait_status);
    return true;
}

void place_close(struct place *place)
{
    if (place_standby(place))
        newborn_close_outputs(&standby_of(place)->process);
    for (size_t i = 0; i < COUNT_OF(place->shims); i++)
        shim_hang_up(&place->shims[i]);
}
