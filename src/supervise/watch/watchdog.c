#include "supervise/watch/watchdog.h"

#include "base/json.h"
#include "base/log.h"
#include "observe/straggler.h"
#include "supervise/watch/hang_report.h"
#include "supervise/watch/script_scan.h"

enum {
    LATENESS_INTERVAL = 2000,
    LATENESS_TIME_FOR_EACH_RANK = 2,
    /* A timer that is this late shows that the launcher, and so perhaps all, was frozen. */
    FROZEN_FOR = 1000,
    /* After a hang has been declared, in case the coordinator did not hear of it. */
    REPEAT_AFTER = 10000,
    /* The nodes are not asked more often for the sake of a section. */
    SHORTEST_SECTION_INTERVAL = 100,
};

static void look_at(struct watchdog *watchdog, millis at)
{
    watchdog->look_at = at;
    timer_set(watchdog->timer, at);
}

static void look_later(struct watchdog *watchdog)
{
    millis now = clock_now();
    millis at = hang_clock_look_at(&watchdog->clock, &watchdog->rules, now);
    if (watchdog->lateness)
        at = clock_earlier(at, now + LATENESS_INTERVAL +
                                   (millis)generation_world_size(watchdog->generation) *
                                       LATENESS_TIME_FOR_EACH_RANK);
    look_at(watchdog, at);
}

static void ask(struct watchdog *watchdog, enum query_kind topic, json_callback *take)
{
    json_t *question = watchdog->lateness ? json_pack("{sb}", "beats", true) : json_object();
    watchdog->asked_at = clock_now();
    watchdog->answer_is_stale = false;
    query_client_send(watchdog->query_client, topic, question, false, take, watchdog);
    json_decref(question);
}

/* Whether the answer that has just come is of any use. */
static bool accept_answer(struct watchdog *watchdog)
{
    watchdog->asked_at = 0;
    if (watchdog->generation && watchdog->answer_is_stale)
        look_later(watchdog);
    return watchdog->generation && !watchdog->answer_is_stale &&
           !watchdog->member->training_is_done;
}

static struct hang hang_of(const struct watchdog *watchdog, const json_t *stacks)
{
    return (struct hang){.supervisor = watchdog->supervisor,
                         .generation = watchdog->generation,
                         .clock = &watchdog->clock,
                         .stacks = stacks,
                         .sections = watchdog->sections,
                         .limiting = watchdog->limiting};
}

/* What was printed before the imports are over does not end start-up. */
static bool is_still_importing(const struct watchdog *watchdog, const json_t *stacks)
{
    const struct hang_clock *clock = &watchdog->clock;
    return !clock->heartbeat_at && !clock->section.timeout && !hang_clock_is_in_startup(clock) &&
           clock_now() - clock->started_at < watchdog->rules.startup_timeout &&
           hang_has_importing_rank(stacks);
}

static void declare_hang(struct watchdog *watchdog, const json_t *stacks)
{
    struct arena arena = {0};
    struct hang hang = hang_of(watchdog, stacks);
    struct failure failure;
    if (hang_report(&hang, &arena, &failure))
        member_send(watchdog->member, (struct message){.kind = MESSAGE_HUNG, .hang = &failure});
    look_at(watchdog, clock_now() + REPEAT_AFTER);
    arena_free(&arena);
}

static void on_stacks_of_hang(void *context, json_t *result)
{
    struct watchdog *watchdog = context;
    if (accept_answer(watchdog)) {
        if (is_still_importing(watchdog, result)) {
            watchdog->clock.importing_at = clock_now();
            look_later(watchdog);
        } else {
            declare_hang(watchdog, result);
        }
    }
    json_decref(result);
}

static void on_stacks_for_warning(void *context, json_t *result)
{
    struct watchdog *watchdog = context;
    millis asked_at = watchdog->asked_at;
    if (accept_answer(watchdog)) {
        struct hang hang = hang_of(watchdog, result);
        hang_warn(&hang);
        watchdog->warned_since = hang_clock_quiet_since(&watchdog->clock);
        watchdog->clock.warned_at = asked_at;
        look_later(watchdog);
    }
    json_decref(result);
}

static void notice_new_progress(struct watchdog *watchdog)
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

static void take_age(millis *latest, const json_t *answer, const char *key, millis now)
{
    const json_t *age = json_object_get(answer, key);
    if (json_is_integer(age) && json_integer_value(age) >= 0 && json_integer_value(age) < now)
        *latest = clock_later(*latest, now - json_integer_value(age));
}

static millis timeout_in(const json_t *object)
{
    json_int_t timeout = json_integer_value(json_object_get(object, "timeout"));
    return timeout > 0 && timeout < NEVER / 4 ? timeout : 0;
}

static void watch_sections_of(struct watchdog *watchdog, millis timeout)
{
    millis *shortest = &watchdog->clock.shortest_section;
    if (timeout)
        *shortest = clock_earlier(*shortest ? *shortest : NEVER,
                                  clock_later(timeout, SHORTEST_SECTION_INTERVAL));
}

static void take_sections(struct watchdog *watchdog, const json_t *answers, millis now)
{
    json_array_clear(watchdog->sections);
    watchdog->limiting = NULL;
    watchdog->clock.section = (struct section_limit){0};
    for (size_t i = 0; i < json_array_size(answers); i++)
        json_array_extend(watchdog->sections,
                          json_object_get(json_array_get(answers, i), "sections"));
    for (size_t i = 0; i < json_array_size(watchdog->sections); i++) {
        const json_t *section = json_array_get(watchdog->sections, i);
        struct section_limit limit = {.timeout = timeout_in(section),
                                      .progress_at = watchdog->clock.started_at};
        take_age(&limit.progress_at, section, "progress", now);
        watch_sections_of(watchdog, limit.timeout);
        if (hang_clock_offer_section(&watchdog->clock, limit))
            watchdog->limiting = section;
    }
}

static void look_for_late_ranks(struct watchdog *watchdog, const json_t *answers)
{
    json_t *ranks = json_array();
    for (size_t i = 0; i < json_array_size(answers); i++)
        json_array_extend(ranks, json_object_get(json_array_get(answers, i), "ranks"));
    const struct straggler *late;
    int count = straggler_detector_update(watchdog->lateness, ranks, &late);
    json_array_clear(watchdog->late);
    for (int i = 0; i < count; i++) {
        json_array_append_new(
            watchdog->late, json_pack("{si sf}", "rank", late[i].rank, "seconds", late[i].seconds));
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

/* A node that gave no answer may be the one that makes progress. If it is lost, that is found out
 * in its own way. */
static void take_pulse(struct watchdog *watchdog, const json_t *result)
{
    struct hang_clock *clock = &watchdog->clock;
    const json_t *answers = json_object_get(result, "answers");
    bool is_whole = json_array_size(json_object_get(result, "missing")) == 0;
    millis now = clock_now();
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *answer = json_array_get(answers, i);
        take_age(&clock->output_at, answer, "output", now);
        take_age(&clock->heartbeat_at, answer, "heartbeat", now);
        take_age(&clock->section_at, answer, "section_change", now);
        take_age(&clock->pause_at, answer, "pause", now);
        clock->expects_heartbeats |= json_is_true(json_object_get(answer, "expects_heartbeats"));
    }
    watchdog->has_seen_heartbeats |= clock->heartbeat_at != 0;
    clock->expects_heartbeats |=
        watchdog->has_seen_heartbeats || script_scan_found_heartbeats(watchdog->scan);
    take_sections(watchdog, answers, now);
    notice_new_progress(watchdog);
    if (watchdog->lateness && is_whole)
        look_for_late_ranks(watchdog, answers);
    if (!is_whole)
        look_at(watchdog, now + LATENESS_INTERVAL);
    else if (now >= hang_clock_due_at(clock, &watchdog->rules))
        ask(watchdog, QUERY_STACKS, on_stacks_of_hang);
    else if (now >= hang_clock_warn_at(clock, &watchdog->rules))
        ask(watchdog, QUERY_STACKS, on_stacks_for_warning);
    else
        look_later(watchdog);
}

static void on_pulse(void *context, json_t *result)
{
    if (accept_answer(context))
        take_pulse(context, result);
    json_decref(result);
}

static millis heard_timeout(const struct watchdog *watchdog)
{
    const struct generation *own = watchdog->own_generation;
    return own && own->number == watchdog->heard.generation ? watchdog->heard.timeout : 0;
}

static void on_told(void *context, json_t *result)
{
    struct watchdog *watchdog = context;
    if (watchdog->own_timeout && json_array_size(json_object_get(result, "missing")) > 0)
        look_at(watchdog, clock_now() + LATENESS_INTERVAL);
    json_decref(result);
}

/* A question reaches all nodes, so the others need not tell of the same time-out. */
static void tell_of_section(struct watchdog *watchdog)
{
    millis heard = heard_timeout(watchdog);
    if (heard && heard <= watchdog->own_timeout)
        return;
    json_t *question = json_pack("{si si sI}", "generation", watchdog->own_generation->number,
                                 "node_rank", watchdog->own_generation->node_rank, "timeout",
                                 (json_int_t)watchdog->own_timeout);
    query_client_send(watchdog->query_client, QUERY_PROGRESS, question, false, on_told, watchdog);
    json_decref(question);
}

static void on_timer(void *context)
{
    struct watchdog *watchdog = context;
    if (watchdog->own_timeout) {
        tell_of_section(watchdog);
        return;
    }
    if (clock_now() - watchdog->look_at > FROZEN_FOR)
        watchdog->clock.pause_at = clock_now();
    if (!watchdog->asked_at)
        ask(watchdog, QUERY_PROGRESS, on_pulse);
}

void watchdog_begin(struct watchdog *watchdog, const struct generation *generation)
{
    const struct job_spec *spec = watchdog->supervisor->spec;
    watchdog_end(watchdog);
    watchdog->own_generation = generation;
    if (generation->node_rank != 0 && watchdog->member->node_timeout)
        return;
    watchdog->generation = generation;
    watchdog->rules = spec->health;
    /* Servers that have no contact with the trainers' nodes are quiet however training goes. */
    if (!watchdog->member->node_timeout && spec_trainers(spec) == 0)
        watchdog->rules.hang_warning = 0;
    watchdog->clock = (struct hang_clock){.started_at = clock_now()};
    watch_sections_of(watchdog, heard_timeout(watchdog));
    if (spec->health.hang_timeout && spec->command.script && !watchdog->scan)
        watchdog->scan = script_scan_start(watchdog->supervisor->reads, spec->command.script);
    look_later(watchdog);
}

void watchdog_end(struct watchdog *watchdog)
{
    watchdog->generation = watchdog->own_generation = NULL;
    watchdog->own_timeout = 0;
    watchdog->answer_is_stale = true;
    straggler_detector_free(watchdog->lateness);
    watchdog->lateness = NULL;
    json_array_clear(watchdog->late);
    look_at(watchdog, NEVER);
}

void watchdog_note_heartbeats(struct watchdog *watchdog)
{
    watchdog->has_seen_heartbeats = true;
    if (!watchdog->generation || watchdog->lateness ||
        generation_world_size(watchdog->generation) < 2)
        return;
    watchdog->lateness = straggler_detector_new();
    look_later(watchdog);
}

void watchdog_note_section(struct watchdog *watchdog, millis timeout)
{
    if (!watchdog->own_generation || !timeout || timeout == watchdog->own_timeout)
        return;
    if (watchdog->generation)
        watch_sections_of(watchdog, timeout);
    else
        watchdog->own_timeout = timeout;
    look_at(watchdog, clock_now());
}

void watchdog_hear(struct watchdog *watchdog, const json_t *question)
{
    const struct generation *own = watchdog->own_generation;
    int generation = json_get_int(question, "generation");
    millis timeout = timeout_in(question);
    if (!timeout || (own && own->node_rank == json_get_int(question, "node_rank")))
        return;
    if (generation != watchdog->heard.generation || !watchdog->heard.timeout ||
        timeout < watchdog->heard.timeout) {
        watchdog->heard.generation = generation;
        watchdog->heard.timeout = timeout;
    }
    if (watchdog->generation)
        watchdog_note_section(watchdog, heard_timeout(watchdog));
}

json_t *watchdog_late_ranks(const struct watchdog *watchdog)
{
    return json_deep_copy(watchdog->late);
}

void watchdog_init(struct watchdog *watchdog, const struct supervisor_state *context,
                   struct query_client *query_client, struct member *member)
{
    *watchdog = (struct watchdog){.supervisor = context,
                                  .query_client = query_client,
                                  .member = member,
                                  .timer = timer_new(context->loop, on_timer, watchdog),
                                  .sections = json_array(),
                                  .late = json_array()};
}

void watchdog_close(struct watchdog *watchdog)
{
    watchdog_end(watchdog);
    timer_free(watchdog->timer);
    script_scan_free(watchdog->scan);
    json_decref(watchdog->sections);
    json_decref(watchdog->late);
}
