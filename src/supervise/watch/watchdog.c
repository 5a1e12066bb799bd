#include "supervise/watch/watchdog.h"

#include "base/json.h"
#include "base/log.h"
#include "base/range.h"
#include "base/text.h"
#include "job/failure.h"
#include "observe/stacks/comparison.h"
#include "observe/straggler.h"
#include "supervise/on_event.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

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
    /* Stacks that are longer than this are only saved. */
    MAX_SHOWN_BYTES = 16 * 1024,
    MAX_SECTIONS_NAMED = 3,
    MAX_SCANNED_BYTES = 1024 * 1024,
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
    watchdog->is_querying = true;
    watchdog->query_is_stale = false;
    query_client_send(watchdog->query_client, kind, query, false, on_result, watchdog);
    json_decref(query);
}

/* Returns whether the result that has just come is still of use. */
static bool finish_query(struct watchdog *watchdog)
{
    watchdog->is_querying = false;
    if (!watchdog->is_watching)
        return false;
    if (watchdog->query_is_stale)
        schedule_poll(watchdog);
    return !watchdog->query_is_stale && !watchdog->supervisor->member->training_is_done;
}

/* Hangs */

static const json_t *find_rank(const json_t *ranks, int rank)
{
    for (size_t i = 0; i < json_array_size(ranks); i++)
        if (json_get_int(json_array_get(ranks, i), "rank") == rank)
            return json_array_get(ranks, i);
    return NULL;
}

static bool is_in_section(const struct job_progress *progress, int rank)
{
    for (int i = 0; i < progress->section_count; i++)
        if (progress->sections[i].rank == rank)
            return true;
    return false;
}

/* Such as "; ranks 0-3 are in section `evaluate`". */
static const char *format_sections(struct arena *arena, const struct job_progress *progress)
{
    struct strlist names = {0};
    const char *text = "";
    for (int i = 0; i < progress->section_count && names.count < MAX_SECTIONS_NAMED; i++) {
        const char *name = progress->sections[i].name;
        if (strlist_find(&names, name) >= 0)
            continue;
        strlist_add(arena, &names, name);
        struct strlist ranks = {0};
        for (int j = i; j < progress->section_count; j++)
            if (text_equal(progress->sections[j].name, name))
                strlist_add(arena, &ranks, arena_printf(arena, "%d", progress->sections[j].rank));
        text = arena_printf(arena, "%s; rank%s %s %s in section `%s`", text, plural(ranks.count),
                            ranges_normalize(arena, strlist_join(arena, &ranks, ",")),
                            ranks.count == 1 ? "is" : "are", text_printable_line(arena, name));
    }
    return text;
}

static struct stack_comparison compare_stacks(const struct watchdog *watchdog, struct arena *arena,
                                              const json_t *result, const json_t *ranks)
{
    size_t missing = json_array_size(json_object_get(result, "missing"));
    struct stack_comparison comparison = stacks_compare(arena, ranks, &watchdog->generation->roles);
    comparison.summary = arena_printf(arena, "%s%s", comparison.summary,
                                      format_sections(arena, &watchdog->progress));
    /* With nothing to set a rank apart, the one whose time ran out is the best guess. */
    const json_t *overdue = watchdog->limiting ? find_rank(ranks, watchdog->limiting->rank) : NULL;
    if (comparison.odd && !comparison.is_clear && overdue && overdue != comparison.odd &&
        !is_in_section(&watchdog->progress, json_get_int(comparison.odd, "rank"))) {
        comparison.odd = overdue;
        comparison.excerpt = (struct strlist){0};
    }
    if (missing > 0) {
        comparison.summary =
            arena_printf(arena, "%s; %zu of the nodes sent no stacks", comparison.summary, missing);
        comparison.is_clear = false;
    }
    return comparison;
}

static const char *save_stacks(const struct watchdog *watchdog, struct arena *arena,
                               const struct stack_comparison *comparison)
{
    const char *path = arena_printf(arena, "%s/stacks.%d.txt", watchdog->supervisor->dirs->own,
                                    watchdog->generation->number);
    file_queue_write_file(watchdog->supervisor->writes, path,
                          arena_printf(arena, "%s\n\n%s", comparison->summary, comparison->details),
                          true, 0666);
    return path;
}

static struct failure_cause make_cause(struct arena *arena, const struct job_spec *spec,
                                       const struct stack_comparison *comparison)
{
    const json_t *odd = comparison->odd;
    const char *log = json_get_text(odd, "log");
    /* The temporary directory is gone by the time that the user looks. */
    bool has_log = *log && !text_starts(log, arena_printf(arena, "%s/", spec->temp_dir));
    return (struct failure_cause){
        .worker = {.rank = json_get_int(odd, "rank"),
                   .local_rank = json_get_int(odd, "local_rank"),
                   .node_rank = json_get_int(odd, "node_rank"),
                   .host = arena_strdup(arena, json_get_text(odd, "host")),
                   .pid = json_get_int(odd, "pid"),
                   .log = has_log ? arena_strdup(arena, log) : NULL},
        .reason = REASON_HUNG,
        .lines = strlist_copy(arena, &comparison->excerpt),
    };
}

static struct failure make_failure(const struct watchdog *watchdog, struct arena *arena,
                                   const struct stack_comparison *comparison)
{
    const struct hang_clock *clock = &watchdog->clock;
    const struct generation *generation = watchdog->generation;
    millis timeout = hang_clock_timeout(clock, &watchdog->supervisor->spec->health);
    const char *section =
        watchdog->limiting ? text_printable_line(arena, watchdog->limiting->limited_by) : NULL;
    return (struct failure){
        .attempt = generation->number,
        .seconds = clock_seconds(clock_now() - clock->started_at),
        .status = STATUS_TIMED_OUT,
        .nodes = generation->nodes,
        .roles = generation->roles,
        .cause = make_cause(arena, watchdog->supervisor->spec, comparison),
        .quoted_rank = json_get_int(comparison->odd, "rank"),
        .hang = {.seconds = clock_seconds(timeout),
                 .in_startup = hang_clock_is_in_startup(clock),
                 .is_clear = comparison->is_clear,
                 .summary = comparison->summary,
                 .section = section},
    };
}

static bool has_importing_rank(const json_t *ranks)
{
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *threads = json_object_get(json_array_get(ranks, i), "threads");
        const json_t *frames = json_object_get(json_array_get(threads, 0), "frames");
        for (size_t j = 0; j < json_array_size(frames); j++)
            if (text_starts(json_get_text(json_array_get(frames, j), "file"), "<frozen importlib"))
                return true;
    }
    return false;
}

static void report_hang(struct watchdog *watchdog, struct arena *arena, const json_t *ranks,
                        const struct stack_comparison *comparison)
{
    struct hang_clock *clock = &watchdog->clock;
    /* What was printed before the imports are over does not end start-up. */
    if (!clock->heartbeat_at && !clock->section.timeout && !hang_clock_is_in_startup(clock) &&
        clock_now() - clock->started_at < watchdog->config.startup_timeout &&
        has_importing_rank(ranks)) {
        clock->importing_at = clock_now();
        schedule_poll(watchdog);
        return;
    }
    set_timer(watchdog, clock_now() + REPEAT_AFTER);
    if (!comparison->odd) /* no worker is running */
        return;
    const char *path = save_stacks(watchdog, arena, comparison);
    log_warning("the job is hung: %s", comparison->summary);
    if (strlen(comparison->details) <= MAX_SHOWN_BYTES)
        display_announce(watchdog->supervisor->display, comparison->details);
    log_warning("all stacks are in %s", path);
    struct failure failure = make_failure(watchdog, arena, comparison);
    member_send(watchdog->supervisor->member,
                (struct message){.kind = MESSAGE_HUNG, .hang = &failure});
}

static void warn_of_hang(struct watchdog *watchdog, struct arena *arena,
                         const struct stack_comparison *comparison)
{
    struct hang_clock *clock = &watchdog->clock;
    watchdog->warned_since = hang_clock_quiet_since(clock);
    clock->warned_at = watchdog->queried_at;
    schedule_poll(watchdog);
    if (!comparison->odd)
        return;
    save_stacks(watchdog, arena, comparison);
    json_t *fields =
        json_pack("{si sf so sb sb}", "attempt", watchdog->generation->number, "seconds",
                  clock_seconds(clock_now() - watchdog->warned_since), "summary",
                  json_text(comparison->summary), "in_startup", hang_clock_is_in_startup(clock),
                  "expects_heartbeats", clock->expects_heartbeats);
    events_add(watchdog->supervisor->events, "hang_warning", json_incref(fields));
    on_event_send(watchdog->supervisor, "hang_warning", fields,
                  arena_printf(arena, "no progress for %g s: %s",
                               clock_seconds(watchdog->config.hang_warning), comparison->summary));
    log_warning("no progress for %g s (--hang-warning): %s",
                clock_seconds(watchdog->config.hang_warning), comparison->summary);
}

static void on_stacks(void *context, json_t *result)
{
    struct watchdog *watchdog = context;
    if (finish_query(watchdog)) {
        struct arena arena = {0};
        json_t *ranks = progress_ranks_from_json(result);
        struct stack_comparison comparison = compare_stacks(watchdog, &arena, result, ranks);
        if (watchdog->is_hung)
            report_hang(watchdog, &arena, ranks, &comparison);
        else
            warn_of_hang(watchdog, &arena, &comparison);
        json_decref(comparison.groups);
        json_decref(ranks);
        arena_free(&arena);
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
                                 watchdog->script_has_heartbeats;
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
    watchdog->late_count = straggler_detector_update(watchdog->stragglers, ranks, &watchdog->late);
    const struct straggler *late = watchdog->late;
    for (int i = 0; i < watchdog->late_count; i++) {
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
    watchdog->is_hung = now >= hang_clock_due_at(&watchdog->clock, &watchdog->config);
    if (watchdog->is_hung || now >= hang_clock_warn_at(&watchdog->clock, &watchdog->config))
        query_nodes(watchdog, QUERY_STACKS, on_stacks);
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
    if (!watchdog->is_querying)
        query_nodes(watchdog, QUERY_PROGRESS, on_progress);
}

/* On the thread of the file queue, which the watchdog's memory outlasts. */
static void scan_script(void *context, const void *path, size_t length)
{
    (void)length;
    struct watchdog *watchdog = context;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (fd < 0)
        return;
    char *text = xcalloc(MAX_SCANNED_BYTES, 1);
    /* Unlike read(), it takes nothing from a script that is a pipe. */
    ssize_t size = pread(fd, text, MAX_SCANNED_BYTES, 0);
    watchdog->script_has_heartbeats = size > 0 && script_text_has_heartbeats(text, (size_t)size);
    free(text);
    close(fd);
}

void watchdog_begin(struct watchdog *watchdog, const struct generation *generation)
{
    const struct job_spec *spec = watchdog->supervisor->spec;
    bool is_alone = !watchdog->supervisor->member->node_timeout;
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
    const char *script = spec->command.script;
    if (spec->health.hang_timeout && script && !watchdog->has_scanned_script)
        file_queue_add(watchdog->supervisor->reads, scan_script, watchdog, script, strlen(script));
    watchdog->has_scanned_script = true;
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
                   struct query_client *query_client)
{
    *watchdog = (struct watchdog){.supervisor = supervisor,
                                  .query_client = query_client,
                                  .timer = timer_new(supervisor->loop, on_timer, watchdog)};
}

void watchdog_close(struct watchdog *watchdog)
{
    watchdog_end(watchdog);
    timer_free(watchdog->timer);
    arena_free(&watchdog->progress_arena);
}
