/* A snapshot's nodes and ranks: as they answered, or else as the job's history left them. */
#include "cli/watch/snapshot.h"

#include "base/text.h"
#include "cli/watch/format.h"
#include "observe/history_values.h"

#include <math.h>

#define NODE_MEMBERS                                                           \
    "name:t host:t pid:i node_rank:i state:t why:t folder:t standbys_ready:i " \
    "standby_memory_bytes:n"
#define RANK_MEMBERS                                                                       \
    "rank:i local_rank:i role:t index:i pid:i state:t exit_code:i signal:i cpu_seconds:n " \
    "cpu_percent:n memory_bytes:n step:i steps_per_second:n heartbeat_age:n output_age:n " \
    "standby:t late_seconds:n section:t section_age:n section_timeout:n"
#define SERVER_MEMBERS                                                     \
    "rows:n bytes:n pulled_keys:n pushed_keys:n pulled_keys_per_second:n " \
    "pushed_keys_per_second:n last_save_age:n failed_saves:i save_error:t"
#define GPU_MEMBERS "index:i uuid:t name:t busy_percent:n memory_used_bytes:n memory_total_bytes:n"

static json_t *copy_of(const json_t *from, const char *names)
{
    json_t *copy = json_object();
    snapshot_copy(copy, from, names);
    return copy;
}

static const json_t *item_with(const json_t *array, const char *name, const json_t *value)
{
    for (size_t i = 0; i < json_array_size(array); i++)
        if (json_equal(json_object_get(json_array_get(array, i), name), value))
            return json_array_get(array, i);
    return NULL;
}

static const json_t *last_parts(const json_t *history)
{
    return json_object_get(last_of(json_object_get(history, "generations")), "parts");
}

static json_t *answering_node(const json_t *answer)
{
    json_t *node = copy_of(answer, NODE_MEMBERS), *gpus = json_array();
    const json_t *given = json_object_get(answer, "gpus");
    for (size_t i = 0; i < json_array_size(given); i++)
        json_array_append_new(gpus, copy_of(json_array_get(given, i), GPU_MEMBERS));
    json_object_set_new(node, "gpus", gpus);
    const json_t *standbys = json_object_get(answer, "standbys");
    int ready = 0;
    for (size_t i = 0; i < json_array_size(standbys); i++)
        ready += text_equal(json_string_value(json_array_get(standbys, i)), "ready");
    json_object_set_new(node, "standbys_ready",
                        json_array_size(standbys) ? json_integer(ready) : json_null());
    return node;
}

static const char *state_of_silent(const struct launcher *launcher, const json_t *recorded)
{
    static const char *const states[] = {
        [LAUNCHER_KILLED] = "killed",        [LAUNCHER_REMOTE] = "elsewhere",
        [LAUNCHER_ENDED] = "ended",          [LAUNCHER_INACCESSIBLE] = "running",
        [LAUNCHER_RUNNING] = "unresponsive",
    };
    if (json_is_number(json_object_get(recorded, "end")))
        return "ended";
    return launcher ? states[launcher->state] : "unresponsive";
}

static json_t *why_silent(const json_t *recorded)
{
    struct arena arena = {0};
    const json_t *set_aside = json_object_get(recorded, "set_aside");
    const char *why = NULL;
    if (json_is_object(set_aside))
        why = arena_printf(&arena, "set aside: %s", json_get_text(set_aside, "why"));
    else if (json_is_number(json_object_get(recorded, "end")))
        why = format_outcome(&arena, json_get_text(recorded, "outcome"),
                             json_get_int(recorded, "status"));
    json_t *text = json_text(why);
    arena_free(&arena);
    return text;
}

static json_t *silent_node(const struct job *job, const json_t *recorded, const json_t *part)
{
    const struct launcher *launcher =
        launchers_find(&job->launchers, json_get_text(recorded, "name"));
    json_t *node = copy_of(recorded, NODE_MEMBERS);
    snapshot_copy(node, part, "node_rank:i");
    json_object_set_new(node, "state", json_string(state_of_silent(launcher, recorded)));
    json_object_set_new(node, "why", why_silent(recorded));
    json_object_set_new(node, "folder", json_text(launcher ? launcher->dir : NULL));
    json_object_set_new(node, "gpus", json_array());
    return node;
}

json_t *snapshot_nodes(const struct job *job, const json_t *reply, const json_t *history)
{
    const json_t *answers = json_object_get(reply, "answers");
    const json_t *launchers = json_object_get(history, "launchers");
    json_t *nodes = json_array();
    for (size_t i = 0; i < json_array_size(answers); i++)
        json_array_append_new(nodes, answering_node(json_array_get(answers, i)));
    for (size_t i = 0; i < json_array_size(launchers); i++) {
        const json_t *recorded = json_array_get(launchers, i);
        json_t *index = json_integer((json_int_t)i);
        if (!item_with(answers, "name", json_object_get(recorded, "name")))
            json_array_append_new(
                nodes,
                silent_node(job, recorded, item_with(last_parts(history), "launcher", index)));
        json_decref(index);
    }
    history_sort(nodes, "node_rank");
    return nodes;
}

static json_t *new_rank(const json_t *from, const json_t *node, const json_t *placed)
{
    json_t *rank = copy_of(from, RANK_MEMBERS);
    const json_t *server = json_object_get(from, "server");
    json_object_set_new(rank, "server",
                        json_is_object(server) ? copy_of(server, SERVER_MEMBERS) : json_null());
    snapshot_copy(rank, node, "host:t");
    snapshot_copy(rank, placed, "node_rank:i");
    return rank;
}

static json_t *cpu_percent(const json_t *rank, const json_t *earlier_ranks, millis interval)
{
    const json_t *earlier = item_with(earlier_ranks, "pid", json_object_get(rank, "pid"));
    const json_t *then = json_object_get(earlier, "cpu_seconds"),
                 *now = json_object_get(rank, "cpu_seconds");
    if (!json_is_number(then) || !json_is_number(now) || interval <= 0)
        return json_null();
    /* The sum falls when a process leaves the session unreaped. */
    double share = (json_number_value(now) - json_number_value(then)) / clock_seconds(interval);
    return json_real(round(fmin(fmax(share, 0), 1e6) * 100));
}

static void add_answered(json_t *ranks, const json_t *answer, struct sample before, millis at)
{
    const json_t *own = json_object_get(answer, "ranks");
    const json_t *earlier = item_with(json_object_get(before.reply, "answers"), "name",
                                      json_object_get(answer, "name"));
    for (size_t i = 0; i < json_array_size(own); i++) {
        json_t *rank = new_rank(json_array_get(own, i), answer, answer);
        if (!text_equal(json_get_text(rank, "state"), "exited"))
            snapshot_copy(rank, NULL, "exit_code:i signal:i");
        json_object_set_new(rank, "cpu_percent",
                            cpu_percent(rank, json_object_get(earlier, "ranks"), at - before.at));
        json_array_append_new(ranks, rank);
    }
}

static void mark_late(json_t *ranks, const json_t *answer)
{
    const json_t *late = json_object_get(answer, "late");
    for (size_t i = 0; json_array_size(late) > 0 && i < json_array_size(ranks); i++) {
        json_t *rank = json_array_get(ranks, i);
        json_t *seconds =
            json_object_get(item_with(late, "rank", json_object_get(rank, "rank")), "seconds");
        if (json_is_number(seconds))
            json_object_set(rank, "late_seconds", seconds);
    }
}

static void add_recorded(json_t *ranks, const json_t *part, const json_t *history)
{
    const json_t *workers = json_object_get(part, "workers");
    const json_t *node = json_array_get(json_object_get(history, "launchers"),
                                        (size_t)json_get_int(part, "launcher"));
    for (size_t i = 0; i < json_array_size(workers); i++) {
        json_t *rank = new_rank(json_array_get(workers, i), node, part);
        const json_t *exit = json_object_get(json_array_get(workers, i), "exit");
        snapshot_copy(rank, exit, "exit_code:i signal:i");
        json_object_set_new(rank, "local_rank", json_integer((json_int_t)i));
        json_object_set_new(rank, "state",
                            json_string(json_is_object(exit) ? "exited" : "unknown"));
        json_array_append_new(ranks, rank);
    }
}

json_t *snapshot_ranks(struct sample before, struct sample now, const json_t *history)
{
    const json_t *answers = json_object_get(now.reply, "answers");
    const json_t *parts = now.reply ? NULL : last_parts(history);
    json_t *ranks = json_array();
    for (size_t i = 0; i < json_array_size(answers); i++)
        add_answered(ranks, json_array_get(answers, i), before, now.at);
    for (size_t i = 0; i < json_array_size(answers); i++)
        mark_late(ranks, json_array_get(answers, i));
    for (size_t i = 0; i < json_array_size(parts); i++)
        add_recorded(ranks, json_array_get(parts, i), history);
    history_sort(ranks, "rank");
    return ranks;
}
