#include "cli/watch/snapshot.h"

#include "base/text.h"
#include "observe/history_values.h"

#include <string.h>

static bool fits(const json_t *value, char type)
{
    if (type == 't')
        return json_is_string(value);
    return (type == 'i' ? json_is_integer(value) : json_is_number(value)) &&
           json_number_value(value) >= 0;
}

void snapshot_copy(json_t *to, const json_t *from, const char *names)
{
    for (const char *colon; (colon = strchr(names, ':')); names = colon + 2 + (colon[2] == ' ')) {
        char name[32];
        snprintf(name, sizeof name, "%.*s", (int)(colon - names), names);
        json_t *value = json_object_get(from, name);
        json_object_set(to, name, fits(value, colon[1]) ? value : json_null());
    }
}

static void set_or_null(json_t *to, const char *name, json_t *value)
{
    json_object_set(to, name, value ? value : json_null());
}

/* The first of these that any node is in. */
static const char *state_of_nodes(const json_t *answers)
{
    static const char *const states[] = {"stopping", "suspended", "starting", "running",
                                         "finished"};
    for (size_t i = 0; i < COUNT_OF(states); i++)
        for (size_t j = 0; j < json_array_size(answers); j++)
            if (text_equal(json_get_text(json_array_get(answers, j), "state"), states[i]))
                return text_equal(states[i], "finished") ? "stopping" : states[i];
    return "waiting";
}

static const char *state_of(const struct job *job, const json_t *reply)
{
    const struct launcher *launcher = job_primary_launcher(job);
    if (reply)
        return state_of_nodes(json_object_get(reply, "answers"));
    if (job->is_running)
        return "unresponsive";
    if (!launcher || launcher->state == LAUNCHER_ENDED)
        return "ended";
    return launcher->state == LAUNCHER_KILLED   ? "killed"
           : launcher->state == LAUNCHER_REMOTE ? "elsewhere"
                                                : "running";
}

static json_t *known_text(const char *text)
{
    return text && *text ? json_text(text) : json_null();
}

static json_t *identify_by_files(const struct job *job, const char *state)
{
    const struct launcher *first = job->launchers.items[0], *last = job_primary_launcher(job);
    for (int i = 1; i < job->launchers.count; i++)
        first = job->launchers.items[i]->started < first->started ? job->launchers.items[i] : first;
    bool has_ended = text_equal(state, "ended");
    return json_pack("{so so so so sf so so so}", "name", json_text(first->name), "job_id",
                     json_text(first->job_id), "script", json_text(first->script), "host",
                     json_text(last->host), "started", first->started, "ended",
                     has_ended || text_equal(state, "killed") ? json_real(last->last_event)
                                                              : json_null(),
                     "outcome", known_text(has_ended ? last->outcome : NULL), "status",
                     has_ended ? json_integer(last->status) : json_null());
}

static json_t *identify_by_answer(const json_t *reply, const json_t *history)
{
    json_t *brief = json_object();
    const json_t *answer = json_array_get(json_object_get(reply, "answers"), 0);
    snapshot_copy(brief, history ? history : answer, "name:t job_id:t script:t");
    snapshot_copy(brief, answer, "host:t started:n");
    if (history)
        set_or_null(brief, "started", json_object_get(history, "start"));
    snapshot_copy(brief, NULL, "ended:n outcome:t status:i");
    return brief;
}

/* The job is as far, and as fast, as its last rank. */
static void keep_least(json_t *brief, const json_t *rank, const char *name, char type)
{
    json_t *value = json_object_get(rank, name), *least = json_object_get(brief, name);
    if (fits(value, type) &&
        (json_is_null(least) || json_number_value(value) < json_number_value(least)))
        json_object_set(brief, name, value);
}

/* Once any rank has sent a heartbeat, output is no progress, on any node. */
static void add_progress_age(json_t *brief, const json_t *answers)
{
    json_t *least = json_object();
    snapshot_copy(least, NULL, "heartbeat_age:n section_change_age:n");
    snapshot_copy(brief, NULL, "progress_age:n");
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *ranks = json_object_get(json_array_get(answers, i), "ranks");
        keep_least(brief, json_array_get(answers, i), "progress_age", 'n');
        for (size_t j = 0; j < json_array_size(ranks); j++) {
            keep_least(least, json_array_get(ranks, j), "heartbeat_age", 'n');
            keep_least(least, json_array_get(ranks, j), "section_change_age", 'n');
        }
    }
    if (is_set(least, "heartbeat_age"))
        set_time(brief, "progress_age",
                 fmin(time_in(least, "heartbeat_age"), time_in(least, "section_change_age")));
    json_decref(least);
}

static void add_progress(json_t *brief, const json_t *answers)
{
    int generation = -1, nodes = 0;
    size_t ranks = 0;
    snapshot_copy(brief, NULL, "step:i steps_per_second:n");
    for (size_t i = 0; i < json_array_size(answers); i++) {
        const json_t *answer = json_array_get(answers, i), *own = json_object_get(answer, "ranks");
        if (json_get_int(answer, "generation") > generation)
            generation = json_get_int(answer, "generation");
        nodes += json_array_size(own) > 0;
        ranks += json_array_size(own);
        for (size_t j = 0; j < json_array_size(own); j++) {
            keep_least(brief, json_array_get(own, j), "step", 'i');
            keep_least(brief, json_array_get(own, j), "steps_per_second", 'n');
        }
    }
    json_object_set_new(brief, "generation",
                        generation < 0 ? json_null() : json_integer(generation));
    json_object_set_new(brief, "node_count", answers ? json_integer(nodes) : json_null());
    json_object_set_new(brief, "rank_count",
                        answers ? json_integer((json_int_t)ranks) : json_null());
}

json_t *snapshot_brief(const struct job *job, const json_t *reply, const json_t *history)
{
    const char *state = state_of(job, reply);
    json_t *brief =
        job->launchers.count ? identify_by_files(job, state) : identify_by_answer(reply, history);
    json_object_set_new(brief, "state", json_string(state));
    add_progress(brief, json_object_get(reply, "answers"));
    add_progress_age(brief, json_object_get(reply, "answers"));
    return brief;
}

static json_t *restart_after(const json_t *generation)
{
    json_t *restart = json_object();
    set_or_null(restart, "time", json_object_get(generation, "stopped"));
    set_or_null(restart, "generation", json_object_get(generation, "number"));
    set_or_null(restart, "kind", json_object_get(generation, "ending"));
    snapshot_copy(restart, generation, "cause:t recovery:n recovery_until:t");
    return restart;
}

static json_t *restart_of_server(const json_t *event)
{
    json_t *restart = json_object();
    snapshot_copy(restart, event, "time:n generation:i");
    json_object_set_new(restart, "kind", json_string("server"));
    json_object_set_new(
        restart, "cause",
        json_sprintf("server %d died, and started again alone", json_get_int(event, "server")));
    snapshot_copy(restart, NULL, "recovery:n recovery_until:t");
    return restart;
}

static json_t *list_restarts(const json_t *history)
{
    const json_t *generations = json_object_get(history, "generations");
    const json_t *servers = json_object_get(history, "server_restarts");
    json_t *restarts = json_array();
    size_t server = 0;
    for (size_t i = 0; i < json_array_size(generations); i++) {
        const json_t *generation = json_array_get(generations, i);
        while (server < json_array_size(servers) &&
               json_get_int(json_array_get(servers, server), "generation") <=
                   json_get_int(generation, "number"))
            json_array_append_new(restarts, restart_of_server(json_array_get(servers, server++)));
        if (i + 1 < json_array_size(generations))
            json_array_append_new(restarts, restart_after(generation));
    }
    return restarts;
}

/* A generation's own count is as of its start, and so lacks the servers restarted during it. */
static json_int_t restarts_on_record(const json_t *history, const json_t *generation)
{
    const json_t *servers = json_object_get(history, "server_restarts");
    json_int_t count = json_get_int(generation, "restarts");
    for (size_t i = 0; i < json_array_size(servers); i++)
        if (json_get_int(json_array_get(servers, i), "generation") ==
            json_get_int(generation, "number"))
            count++;
    return count;
}

static void add_history(json_t *snapshot, const json_t *reply, const json_t *history)
{
    const json_t *last = last_of(json_object_get(history, "generations"));
    static const char *const plain_endings[] = {"succeeded", "signalled", "unknown", NULL};
    bool has_cause = !text_starts_any(json_get_text(last, "ending"), plain_endings);
    json_object_set_new(snapshot, "cause",
                        known_text(has_cause ? json_get_text(last, "cause") : NULL));
    snapshot_copy(snapshot, history, "error:t max_restarts:i");
    json_int_t counted = restarts_on_record(history, last);
    const json_t *answers = json_object_get(reply, "answers");
    for (size_t i = 0; i < json_array_size(answers); i++)
        if (json_get_int(json_array_get(answers, i), "restarts") > counted)
            counted = json_get_int(json_array_get(answers, i), "restarts");
    json_object_set_new(snapshot, "counted_restarts", json_integer(counted));
    json_object_set_new(snapshot, "restarts", list_restarts(history));
    if (reply || !last)
        return;
    set_or_null(snapshot, "generation", json_object_get(last, "number"));
    set_or_null(snapshot, "node_count", json_object_get(last, "nodes"));
    snapshot_copy(snapshot, last, "step:i");
}

static bool has_every_part(const json_t *history)
{
    const json_t *last = last_of(json_object_get(history, "generations"));
    return json_array_size(json_object_get(last, "parts")) >= (size_t)json_get_int(last, "nodes");
}

json_t *snapshot_whole(const struct job *job, struct sample before, struct sample now,
                       const json_t *history)
{
    json_t *snapshot = json_pack("{si sf}", "version", SNAPSHOT_VERSION, "time", clock_wall());
    json_object_update_new(snapshot, snapshot_brief(job, now.reply, history));
    add_history(snapshot, now.reply, history);
    json_t *ranks = snapshot_ranks(before, now, history);
    if (!now.reply && json_array_size(ranks) > 0 && has_every_part(history))
        json_object_set_new(snapshot, "rank_count",
                            json_integer((json_int_t)json_array_size(ranks)));
    json_object_set_new(snapshot, "nodes", snapshot_nodes(job, now.reply, history));
    json_object_set_new(snapshot, "ranks", ranks);
    json_t *missing = missing_nodes(now.reply);
    if (!job->is_running && json_is_false(json_object_get(history, "complete")))
        json_array_append_new(missing, json_string("some nodes, whose files are not here"));
    json_object_set_new(snapshot, "missing", missing);
    json_object_set_new(snapshot, "submission", json_null());
    return snapshot;
}
