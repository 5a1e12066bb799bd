#include "supervise/watch/progress.h"

#include "base/json.h"

json_t *progress_age_of(millis at)
{
    return at ? json_integer(clock_later(clock_now() - at, 0)) : json_null();
}

static json_t *describe_open(const struct attempt *attempt, int local_rank,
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
                      progress_age_of(attempt_section_progress_at(attempt, local_rank, sections))));
    return open;
}

json_t *progress_describe(const struct attempt *attempt, const struct worker_activity *signs)
{
    json_t *open = json_array();
    millis changed_at = 0;
    bool expects_heartbeats = false;
    for (int i = 0; i < attempt->started; i++) {
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        changed_at = clock_later(changed_at, sections.changed_at);
        expects_heartbeats |= sections.expects_beats;
        if (sections.open_count > 0 && attempt_is_running(attempt, i))
            json_array_append_new(open, describe_open(attempt, i, &sections));
    }
    return json_pack("{so so so sb so}", "output", progress_age_of(signs->output.last), "heartbeat",
                     progress_age_of(signs->heartbeats.last), "section_change",
                     progress_age_of(changed_at), "expects_heartbeats", expects_heartbeats,
                     "sections", open);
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

static void add_time(json_t *by_name, const char *name, int64_t count, millis total, millis longest)
{
    const json_t *before = json_object_get(by_name, name);
    json_int_t all = count + json_integer_value(json_object_get(before, "count"));
    double seconds = clock_seconds(total) + json_number_value(json_object_get(before, "seconds"));
    double most = json_number_value(json_object_get(before, "longest"));
    json_object_set_new_nocheck(
        by_name, name,
        json_pack("{so sI sf sf}", "name", json_text(name), "count", all, "seconds", seconds,
                  "longest", most > clock_seconds(longest) ? most : clock_seconds(longest)));
}

/* Ranks go through a section side by side, so each name gets the figures of its slowest rank. */
static void keep_slowest(json_t *slowest, const struct sections *sections, millis ended_at)
{
    json_t *own = json_object();
    for (int i = 0; i < sections->ended_count; i++) {
        const struct section_time *time = &sections->ended[i];
        add_time(own, time->name, time->count, time->total, time->longest);
    }
    for (int i = 0; i < sections->open_count; i++) {
        millis time = clock_later(ended_at - sections->open[i].began_at, 0);
        add_time(own, sections->open[i].name, 1, time, time);
    }
    for (void *at = json_object_iter(own); at; at = json_object_iter_next(own, at)) {
        const json_t *other = json_object_get(slowest, json_object_iter_key(at));
        json_t *time = json_object_iter_value(at);
        if (!other || json_number_value(json_object_get(time, "seconds")) >
                          json_number_value(json_object_get(other, "seconds")))
            json_object_set_nocheck(slowest, json_object_iter_key(at), time);
    }
    json_decref(own);
}

void progress_record(const struct attempt *attempt)
{
    json_t *slowest = json_object(), *open = json_array(), *times = json_array();
    millis changed_at = 0;
    bool expects_heartbeats = false;
    for (int i = 0; i < attempt->started; i++) {
        struct sections sections;
        attempt_read_sections(attempt, i, &sections);
        changed_at = clock_later(changed_at, sections.changed_at);
        expects_heartbeats |= sections.expects_beats;
        keep_slowest(slowest, &sections,
                     attempt_is_running(attempt, i) ? clock_now() : attempt->workers[i].ended_at);
        if (sections.open_count > 0)
            json_array_append_new(open,
                                  json_pack("{si so sb}", "rank", attempt->generation->ranks[i],
                                            "name", json_text(sections_innermost(&sections)->name),
                                            "has_timeout", sections_limiting(&sections) != NULL));
    }
    for (void *at = json_object_iter(slowest); at; at = json_object_iter_next(slowest, at))
        json_array_append(times, json_object_iter_value(at));
    if (expects_heartbeats && !attempt->has_heartbeats)
        events_add(attempt->supervisor->events, "heartbeats_missed",
                   json_pack("{si}", "attempt", attempt->generation->number));
    if (json_array_size(times) > 0)
        events_add(attempt->supervisor->events, "sections_timed",
                   json_pack("{si sO sO so}", "attempt", attempt->generation->number, "sections",
                             times, "open", open, "last_change",
                             changed_at
                                 ? json_real(clock_wall() - clock_seconds(clock_now() - changed_at))
                                 : json_null()));
    json_decref(slowest);
    json_decref(open);
    json_decref(times);
}
