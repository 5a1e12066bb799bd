#include "supervise/watch/progress.h"

#include "base/json.h"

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

static bool contains(const char *text, size_t length, const char *needle)
{
    return memmem(text, length, needle, strlen(needle)) != NULL;
}

bool script_text_has_heartbeats(const char *text, size_t length)
{
    if (length >= 4 && memcmp(text, "\177ELF", 4) == 0)
        return contains(text, length, "lb_heartbeat");
    const char *call =
        contains(text, length, "import longboat as ") ? ".heartbeat(" : "longboat.heartbeat";
    for (const char *line = text, *end; line < text + length; line = end + 1) {
        end = memchr(line, '\n', (size_t)(text + length - line));
        end = end ? end : text + length - 1;
        const char *comment = memchr(line, '#', (size_t)(end - line));
        size_t code = (size_t)((comment ? comment : end + 1) - line);
        if (contains(line, code, call) ||
            (contains(line, code, "from longboat import") && contains(line, code, "heartbeat")))
            return true;
    }
    return false;
}
