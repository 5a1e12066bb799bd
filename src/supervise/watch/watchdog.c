#include "supervise/watch/watchdog.h"

#include "base/json.h"
#include "base/log.h"
#include "observe/straggler.h"
#include "supervise/watch/hang_report.h"
#include "supervise/watch/script_scan.h"

enum {
    STRAGGLER_POLL_INTERVAL = 2000,
    STRAGGLER_POLL_TIME_PER_RANK = 2,
    /* When some node has not replied. */
    RETRY_INTERVAL = 2000,
    /* A timer that is this late shows that the launcher, and so perhaps all, was frozen. */
    FROZEN_AFTER = 1000,
    /* After a hang has been reported, in case the report did not reach the coordinator. */
    REPEAT_AFTER = 10000,
    /* The nodes are not queried more often for the sake of a section. */
    MIN_SECTION_POLL_INTERVAL = 100,
};

static void set_timer(struct watchdog *watchdog, millis at)
{
    watchdog->timer_at = at;
    timer_set(watchdog->timer, at);
}

static void schedule_poll(struct watchdog *watchdog)
{
    millis now = clock_now();
    millis at = hang_clock_poll_at(&watchdog->clock, &watchdog->config, now);
    millis ranks = generation_world_size(watchdog->generation);
    if (watchdog->stragglers)
        at =
            clock_earlier(at, now + STRAGGLER_POLL_INTERVAL + ranks * STRAGGLER_POLL_TIME_PER_RANK);
    set_timer(watchdog, at);
}

static void query_nodes(struct watchdog *watchdog, enum query_kind kind, json_callback *on_result)
{
    json_t *query = watchdog->stragglers ? json_pack("{sb}", "beats", true) : json_object();
    watchdog->queried_at = clock_now();
    watchdog->query_is_stale = false;
    query_client_send(watchdog->query_client, kind, query, false, on_result, watchdog);
    json_decref(query);
}

/* Returns whether the result that has just come is still of use. */
static bool finish_query(struct watchdog *watchdog)
{
    watchdog->queried_at = 0;
    if (!watchdog->is_watching)
        return false;
    if (watchdog->query_is_stale)
        schedule_poll(watchdog);
    return !watchdog->query_is_stale && !watchdog->member->training_is_done;
}

/* Hangs */

static struct hang hang_of(const struct watchdog *watchdog, const json_t *stacks)
{
    return (struct hang){.supervisor = watchdog->supervisor,
                         .generation = watchdog->generation,
                         .clock = &watchdog->clock,
                         .stacks = stacks,
                         .progress = &watchdog->progress,
                         .limiting = watchdog->limiting};
}

static void report_hang(struct watchdog *watchdog, const json_t *stacks)
{
    struct hang_clock *clock = &watchdog->clock;
    /* What was printed before the imports are over does not end start-up. */
    if (!clock->heartbeat_at && !clock->section.timeout && !hang_clock_is_in_startup(clock) &&
        clock_now() - clock->started_at < watchdog->config.startup_timeout &&
        hang_has_importing_rank(stacks)) {
        clock->importing_at = clock_now();
        schedule_poll(watchdog);
        return;
    }
    struct arena arena = {0};
    struct hang hang = hang_of(watchdog, stacks);
    struct failure failure;
    if (hang_report(&hang, &arena, &failure))
        member_send(watchdog->member, (struct message){.kind = MESSAGE_HUNG, .hang = &failure});
    set_timer(watchdog, clock_now() + REPEAT_AFTER);
    arena_free(&arena);
}

static void on_stacks_for_report(void *context, json_t *result)
{
    if (finish_query(context))
        report_hang(context, result);
    json_decref(result);
}

static void on_stacks_for_warning(void *context, json_t *result)
{
    struct watchdog *watchdog = context;
    millis queried_at = watchdog->queried_at;
    if (finish_query(watchdog)) {
        struct hang hang = hang_of(watchdog, result);
        hang_warn(&hang);
        watchdog->warned_since = hang_clock_quiet_since(&watchdog->clock);
        watchdog->clock.warned_at = queried_at;
        schedule_poll(watchdog);
    }
    json_decref(result);
}

/* Progress */

static void poll_at_least_every(struct watchdog *watchdog, millis timeout)
{
    millis *shortest = &watchdog->clock.shortest_section;
    if (timeout)
        *shortest = clock_earlier(*shortest ? *shortest : NEVER,
                                  clock_later(timeout, MIN_SECTION_POLL_INTERVAL));
}

static void update_clock(struct watchdog *watchdog)
{
    const struct job_progress *progress = &watchdog->progress;
    struct hang_clock *clock = &watchdog->clock;
    clock->output_at = clock_later(clock->output_at, progress->output_at);
    clock->heartbeat_at = clock_later(clock->heartbeat_at, progress->heartbeat_at);
    clock->section_at = clock_later(clock->section_at, progress->section_at);
    clock->pause_at = clock_later(clock->pause_at, progress->pause_at);
    watchdog->has_seen_heartbeats |= clock->heartbeat_at != 0;
    clock->expects_heartbeats |= progress->expects_heartbeats || watchdog->has_seen_heartbeats ||
                                 script_scan_found_heartbeats(watchdog->scan);
    watchdog->limiting = NULL;
    clock->section = (struct section_limit){0};
    for (int i = 0; i < progress->section_count; i++) {
        const struct open_section *section = &progress->sections[i];
        struct section_limit limit = {.timeout = section->timeout,
                                      .progress_at =
                                          clock_later(section->progress_at, clock->started_at)};
        poll_at_least_every(watchdog, limit.timeout);
        if (hang_clock_offer_section(clock, limit))
            watchdog->limiting = section;
    }
}

static void check_progress_resumed(struct watchdog *watchdog)
{
    millis progress_at = hang_clock_progress_at(&watchdog->clock);
    if (!watchdog->clock.warned_at || progress_at < watchdog->clock.warned_at)
        return;
    double seconds = clock_seconds(progress_at - watchdog->warned_since);
    watchdog->clock.warned_at = 0;
    events_add(watchdog->supervisor->events, "progress_resumed",
               json_pack("{si sf}", "attempt", watchdog->generation->number, "seconds", seconds));
    log_info("there is progress again, after about %.0f s", seconds);
}

static void check_stragglers(struct watchdog *watchdog, const json_t *result)
{
    json_t *ranks = progress_ranks_from_json(result);
    const struct straggler *late;
    int count = straggler_detector_update(watchdog->stragglers, ranks, &late);
    watchdog->late = late;
    watchdog->late_count = count;
    for (int i = 0; i < count; i++) {
        if (!late[i].is_new)
            continue;
        log_warning("%s", late[i].text);
        events_add(watchdog->supervisor->events, "rank_late",
                   json_pack("{si si sf so}", "attempt", watchdog->generation->number, "rank",
                             late[i].rank, "seconds", late[i].seconds, "text",
                             json_text(late[i].text)));
    }
    json_decref(ranks);
}

static void check_progress(struct watchdog *watchdog, const json_t *result)
{
    millis now = clock_now();
    arena_free(&watchdog->progress_arena);
    watchdog->progress = progress_from_json(&watchdog->progress_arena, result, now);
    update_clock(watchdog);
    check_progress_resumed(watchdog);
    /* A node that has not replied may be the one that makes progress. If it is lost, its lease
     * shows that. */
    if (!watchdog->progress.is_complete) {
        set_timer(watchdog, now + RETRY_INTERVAL);
        return;
    }
    if (watchdog->stragglers)
        check_stragglers(watchdog, result);
    if (now >= hang_clock_due_at(&watchdog->clock, &watchdog->config))
        query_nodes(watchdog, QUERY_STACKS, on_stacks_for_report);
    else if (now >= hang_clock_warn_at(&watchdog->clock, &watchdog->config))
        query_nodes(watchdog, QUERY_STACKS, on_stacks_for_warning);
    else
        schedule_poll(watchdog);
}

static void on_progress(void *context, json_t *result)
{
    if (finish_query(context))
        check_progress(context, result);
    json_decref(result);
}

/* Announcing a section's time-out to node 0 */

static millis announced_timeout(const struct watchdog *watchdog)
{
    const struct generation *own = watchdog->generation;
    bool is_current = own && own->number == watchdog->announced.generation;
    return is_current ? watchdog->announced.timeout : 0;
}

static void on_announced(void *context, json_t *result)
{
    struct watchdog *watchdog = context;
    if (watchdog->own_timeout && json_array_size(json_object_get(result, "missing")) > 0)
        set_timer(watchdog, clock_now() + RETRY_INTERVAL);
    json_decref(result);
}

/* A query reaches all nodes, so the others need not announce the same time-out. */
static void announce_timeout(struct watchdog *watchdog)
{
    millis announced = announced_timeout(watchdog);
    if (announced && announced <= watchdog->own_timeout)
        return;
    json_t *query =
        json_pack("{si si sI}", "generation", watchdog->generation->number, "node_rank",
                  watchdog->generation->node_rank, "timeout", (json_int_t)watchdog->own_timeout);
    query_client_send(watchdog->query_client, QUERY_PROGRESS, query, false, on_announced, watchdog);
    json_decref(query);
}

void watchdog_note_section(struct watchdog *watchdog, millis timeout)
{
    if (!watchdog->generation || !timeout || timeout == watchdog->own_timeout)
        return;
    if (watchdog->is_watching)
        poll_at_least_every(watchdog, timeout);
    else
        watchdog->own_timeout = timeout;
    set_timer(watchdog, clock_now());
}

void watchdog_note_query(struct watchdog *watchdog, const json_t *query)
{
    const struct generation *own = watchdog->generation;
    int generation = json_get_int(query, "generation");
    millis timeout = progress_timeout_from_json(query);
    if (!timeout || (own && own->node_rank == json_get_int(query, "node_rank")))
        return;
    if (generation != watchdog->announced.generation || !watchdog->announced.timeout ||
        timeout < watchdog->announced.timeout) {
        watchdog->announced.generation = generation;
        watchdog->announced.timeout = timeout;
    }
    if (watchdog->is_watching)
        watchdog_note_section(watchdog, announced_timeout(watchdog));
}

static void on_timer(void *context)
{
    struct watchdog *watchdog = context;
    if (!watchdog->is_watching) {
        announce_timeout(watchdog);
        return;
    }
    if (clock_now() - watchdog->timer_at > FROZEN_AFTER)
        watchdog->clock.pause_at = clock_now();
    if (!watchdog->queried_at)
        query_nodes(watchdog, QUERY_PROGRESS, on_progress);
}

void watchdog_begin(struct watchdog *watchdog, const struct generation *generation)
{
    const struct job_spec *spec = watchdog->supervisor->spec;
    bool is_alone = !watchdog->member->node_timeout;
    watchdog_end(watchdog);
    watchdog->generation = generation;
    watchdog->is_watching = generation->node_rank == 0 || is_alone;
    if (!watchdog->is_watching)
        return;
    watchdog->config = spec->health;
    /* Servers that have no contact with the trainers' nodes are quiet however training goes. */
    if (is_alone && spec_trainers(spec) == 0)
        watchdog->config.hang_warning = 0;
    watchdog->clock = (struct hang_clock){.started_at = clock_now()};
    poll_at_least_every(watchdog, announced_timeout(watchdog));
    if (spec->health.hang_timeout && spec->command.script && !watchdog->scan)
        watchdog->scan = script_scan_start(watchdog->supervisor->reads, spec->command.script);
    schedule_poll(watchdog);
}

void watchdog_end(struct watchdog *watchdog)
{
    watchdog->generation = NULL;
    watchdog->is_watching = false;
    watchdog->own_timeout = 0;
    watchdog->query_is_stale = true;
    straggler_detector_free(watchdog->stragglers);
    watchdog->stragglers = NULL;
    watchdog->late_count = 0;
    set_timer(watchdog, NEVER);
}

void watchdog_note_heartbeats(struct watchdog *watchdog)
{
    watchdog->has_seen_heartbeats = true;
    if (!watchdog->is_watching || watchdog->stragglers ||
        generation_world_size(watchdog->generation) < 2)
        return;
    watchdog->stragglers = straggler_detector_new();
    schedule_poll(watchdog);
}

void watchdog_init(struct watchdog *watchdog, const struct supervisor_state *supervisor,
                   struct query_client *query_client, struct member *member)
{
    *watchdog = (struct watchdog){.supervisor = supervisor,
                                  .query_client = query_client,
                                  .member = member,
                                  .timer = timer_new(supervisor->loop, on_timer, watchdog)};
}

void watchdog_close(struct watchdog *watchdog)
{
    watchdog_end(watchdog);
    timer_free(watchdog->timer);
    script_scan_free(watchdog->scan);
    arena_free(&watchdog->progress_arena);
}
