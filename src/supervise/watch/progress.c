#include "supervise/watch/progress.h"

#include "base/json.h"

#include <stdlib.h>
#include <string.h>

static json_t *age_to_json(millis at)
{
    return at ? json_integer(clock_later(clock_now() - at, 0)) : json_null();
}

/* 0 if there is none that is valid. */
static millis time_from_age(const json_t *object, const char *key, millis now)
{
    const json_t *age = json_object_get(object, key);
    json_int_t value = json_integer_value(age);
    return json_is_integer(age) && value >= 0 && value < now ? now - value : 0;
}

static json_t *section_to_json(const struct attempt *attempt, int local_rank,
                               const struct sections *sections)
{
    const struct section *limiting = sections_limiting(sections);
    json_t *open = json_pack("{si so}", "rank", attempt->generation->ranks[local_rank], "name",
                             json_text(sections_innermost(sections)->name));
    if (limiting)
        json_object_update_new(
            open,
            json_pack("{so sI so}", "limited_by", json_text(limiting->name), "timeout",
                      (json_int_t)limiting->timeout, "progress",
                      age_to_json(attempt_section_progress_at(attempt, local_rank, sections))));
    return open;
}

json_t *progress_to_json(const struct attempt *attempt, const struct worker_activity *activity,
                         millis paused_at, bool with_heartbeats)
{
    json_t *open = json_array(), *ranks = json_array();
    for (int i = 0; i < attempt->started; i++) {
        if (!attempt_is_running(attempt, i))
            continue;
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        if (sections.open_count > 0)
            json_array_append_new(open, section_to_json(attempt, i, &sections));
        struct heartbeat_summary beats;
        if (with_heartbeats && heartbeats_read(attempt->plan->workers[i].heartbeat, &beats))
            json_array_append_new(ranks, json_pack("{si so}", "rank", attempt->generation->ranks[i],
                                                   "beats", heartbeats_to_json(&beats)));
    }
    return json_pack("{so so so so sb so so}", "output", age_to_json(activity->output.last),
                     "heartbeat", age_to_json(activity->heartbeats.last), "section_change",
                     age_to_json(activity->section_changed_at), "pause",
                     age_to_json(clock_later(paused_at, activity->held_at)), "expects_heartbeats",
                     activity->expects_heartbeats, "sections", open, "ranks", ranks);
}

millis progress_timeout_from_json(const json_t *object)
{
    json_int_t timeout = json_integer_value(json_object_get(object, "timeout"));
    return timeout > 0 && timeout < NEVER / 4 ? timeout : 0;
}

static json_t *concatenate_replies(const json_t *result, const char *key)
{
    const json_t *replies = json_object_get(result, "answers");
    json_t *all = json_array();
    for (size_t i = 0; i < json_array_size(replies); i++)
        json_array_extend(all, json_object_get(json_array_get(replies, i), key));
    return all;
}

json_t *progress_ranks_from_json(const json_t *result)
{
    return concatenate_replies(result, "ranks");
}

struct job_progress progress_from_json(struct arena *arena, const json_t *result, millis now)
{
    const json_t *replies = json_object_get(result, "answers");
    struct job_progress job = {.is_complete =
                                   json_array_size(json_object_get(result, "missing")) == 0};
    for (size_t i = 0; i < json_array_size(replies); i++) {
        const json_t *reply = json_array_get(replies, i);
        job.output_at = clock_later(job.output_at, time_from_age(reply, "output", now));
        job.heartbeat_at = clock_later(job.heartbeat_at, time_from_age(reply, "heartbeat", now));
        job.section_at = clock_later(job.section_at, time_from_age(reply, "section_change", now));
        job.pause_at = clock_later(job.pause_at, time_from_age(reply, "pause", now));
        job.expects_heartbeats |= json_is_true(json_object_get(reply, "expects_heartbeats"));
    }
    json_t *sections = concatenate_replies(result, "sections");
    job.section_count = (int)json_array_size(sections);
    job.sections = arena_alloc(arena, json_array_size(sections), sizeof *job.sections);
    for (size_t i = 0; i < json_array_size(sections); i++) {
        const json_t *section = json_array_get(sections, i);
        job.sections[i] = (struct open_section){
            .rank = json_get_int(section, "rank"),
            .name = arena_strdup(arena, json_get_text(section, "name")),
            .limited_by = arena_strdup(arena, json_get_text(section, "limited_by")),
            .timeout = progress_timeout_from_json(section),
            .progress_at = time_from_age(section, "progress", now),
        };
    }
    json_decref(sections);
    return job;
}

millis progress_shortest_timeout(const struct attempt *attempt)
{
    millis shortest = NEVER;
    for (int i = 0; i < attempt->started; i++) {
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        if (sections.shortest_timeout)
            shortest = clock_earlier(shortest, sections.shortest_timeout);
    }
    return shortest == NEVER ? 0 : shortest;
}

/* By name, in the order of first appearance. */
struct section_totals {
    struct section_time *items;
    int count;
};

static struct section_time *find_or_add(struct section_totals *totals, const char *name)
{
    for (int i = 0; i < totals->count; i++)
        if (strcmp(totals->items[i].name, name) == 0)
            return &totals->items[i];
    totals->items = xrealloc(totals->items, ((size_t)totals->count + 1) * sizeof *totals->items);
    struct section_time *added = &totals->items[totals->count++];
    *added = (struct section_time){0};
    memcpy(added->name, name, sizeof added->name);
    return added;
}

static void add_time(struct section_time *sum, int64_t count, millis total, millis longest)
{
    sum->count += count;
    sum->total += total;
    sum->longest = clock_later(sum->longest, longest);
}

/* Ranks go through a section side by side, so each name gets the totals of its slowest rank. */
static void keep_slowest(struct section_totals *slowest, const struct sections *sections,
                         millis ended_at)
{
    struct section_totals own = {0};
    for (int i = 0; i < sections->ended_count; i++) {
        const struct section_time *time = &sections->ended[i];
        add_time(find_or_add(&own, time->name), time->count, time->total, time->longest);
    }
    for (int i = 0; i < sections->open_count; i++) {
        millis time = clock_later(ended_at - sections->open[i].began_at, 0);
        add_time(find_or_add(&own, sections->open[i].name), 1, time, time);
    }
    for (int i = 0; i < own.count; i++) {
        struct section_time *other = find_or_add(slowest, own.items[i].name);
        if (other->count == 0 || own.items[i].total > other->total)
            *other = own.items[i];
    }
    free(own.items);
}

static json_t *totals_to_json(const struct section_totals *totals)
{
    json_t *list = json_array();
    for (int i = 0; i < totals->count; i++) {
        const struct section_time *time = &totals->items[i];
        json_array_append_new(list, json_pack("{so sI sf sf}", "name", json_text(time->name),
                                              "count", (json_int_t)time->count, "seconds",
                                              clock_seconds(time->total), "longest",
                                              clock_seconds(time->longest)));
    }
    return list;
}

void progress_record(const struct attempt *attempt, const struct worker_activity *activity)
{
    struct section_totals slowest = {0};
    json_t *open = json_array();
    for (int i = 0; i < attempt->started; i++) {
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        keep_slowest(&slowest, &sections,
                     attempt_is_running(attempt, i) ? clock_now() : attempt->workers[i].ended_at);
        if (sections.open_count > 0)
            json_array_append_new(open,
                                  json_pack("{si so sb}", "rank", attempt->generation->ranks[i],
                                            "name", json_text(sections_innermost(&sections)->name),
                                            "has_timeout", sections_limiting(&sections) != NULL));
    }
    if (activity->expects_heartbeats && !attempt->has_heartbeats)
        events_add(attempt->supervisor->events, "heartbeats_missed",
                   json_pack("{si}", "attempt", attempt->generation->number));
    millis changed_at = activity->section_changed_at;
    if (slowest.count > 0)
        events_add(attempt->supervisor->events, "sections_timed",
                   json_pack("{si so sO so}", "attempt", attempt->generation->number, "sections",
                             totals_to_json(&slowest), "open", open, "last_change",
                             changed_at
                                 ? json_real(clock_wall() - clock_seconds(clock_now() - changed_at))
                                 : json_null()));
    free(slowest.items);
    json_decref(open);
}
