/* What each event adds to a launcher's record. Nothing of an event is kept unchecked.
 *
 * A record's "attempts" are parts (see history.h) with these members too: number, nodes, restarts,
 * store_host, store_port, and, once they are known, signalled, change, change_time, requested,
 * failed_after, hung_for, hung_in_startup, failure, cause, expects_heartbeats, last_section,
 * open_sections, sections, and silences: [{start, time (of the warning), end?}]. */
#include "base/text.h"
#include "observe/failure_report.h"
#include "observe/history.h"
#include "observe/history_values.h"
#include "observe/roles_json.h"

#include <string.h>

enum {
    MAX_NUMBER = 1 << 30,
    MAX_WORKERS = 1 << 16,
    MAX_QUOTED_LINES = 100,
    MAX_SECTIONS = 256,
};

/* A change of membership that is older than this is not why workers are stopped. */
static const double CHANGE_ACTS_WITHIN = 1;

struct step {
    json_t *record;
    json_t *attempt; /* the latest, unless the event names another; or NULL */
    const json_t *event;
    double time;
};

static int whole_or(const json_t *value, int fallback)
{
    json_int_t number = json_integer_value(value);
    return json_is_integer(value) && number >= 0 && number < MAX_NUMBER ? (int)number : fallback;
}

static int whole_in(const json_t *object, const char *key, int fallback)
{
    return whole_or(json_object_get(object, key), fallback);
}

static json_t *text_or_null(json_t *value)
{
    return json_is_string(value) ? json_incref(value) : json_null();
}

static json_t *text_in(const json_t *object, const char *key)
{
    return text_or_null(json_object_get(object, key));
}

static void take_job_start(const struct step *step)
{
    const json_t *event = step->event;
    int nodes = whole_in(event, "nodes", 1);
    json_t *fields = json_pack(
        "{ss ss ss ss ss ss so so si si si si si sb sf}", "name", json_get_text(event, "name"),
        "host", json_get_text(event, "host"), "job_id", json_get_text(event, "job_id"), "script",
        json_get_text(event, "script"), "dialect", json_get_text(event, "dialect"), "release",
        json_get_text(event, "longboat"), "control", text_in(event, "control"), "log_dir",
        text_in(event, "log_dir"), "pid", whole_in(event, "pid", 0), "nodes", nodes, "min_nodes",
        whole_in(event, "min_nodes", nodes), "node_rank", whole_in(event, "node_rank", -1),
        "max_restarts", whole_in(event, "max_restarts", 0), "standby",
        json_is_true(json_object_get(event, "standby")), "start", step->time);
    json_object_set_new(fields, "submission", text_in(event, "submission"));
    json_object_update_missing(step->record, fields);
    json_decref(fields);
}

static json_int_t offset_at(const json_t *offsets, size_t channel)
{
    json_int_t offset = json_integer_value(json_array_get(offsets, channel));
    return offset > 0 ? offset : 0;
}

static json_t *describe_worker(const json_t *event, size_t local_rank)
{
    int rank = whole_or(json_array_get(json_object_get(event, "ranks"), local_rank),
                        whole_in(event, "first_rank", 0) + (int)local_rank);
    struct role_counts roles = roles_from_json(event);
    struct role_rank part = role_of_rank_or_trainer(&roles, rank);
    const json_t *pid = json_array_get(json_object_get(event, "pids"), local_rank);
    const json_t *logs = json_array_get(json_object_get(event, "logs"), local_rank);
    const json_t *offsets = json_array_get(json_object_get(event, "log_offsets"), local_rank);
    return json_pack("{si ss si si s[oo] s[II] sn sn sn}", "rank", rank, "role",
                     role_name(part.role), "index", part.index, "pid", whole_or(pid, 0), "logs",
                     text_or_null(json_array_get(logs, 0)), text_or_null(json_array_get(logs, 1)),
                     "log_offsets", offset_at(offsets, 0), offset_at(offsets, 1), "exit", "started",
                     "why");
}

static json_t *worker_named(const struct step *step)
{
    const json_t *workers = json_object_get(step->attempt, "workers");
    int rank = whole_in(step->event, "rank", -1);
    for (size_t i = 0; i < json_array_size(workers); i++)
        if (json_get_int(json_array_get(workers, i), "rank") == rank)
            return json_array_get(workers, i);
    return NULL;
}

static void count_start(json_t *attempt, const char *way, int change)
{
    if (*way)
        set_int(attempt, way, json_get_int(attempt, way) + change);
}

/* A worker that began warm may yet start again cold. */
static void note_start(const struct step *step, const char *way)
{
    json_t *worker = worker_named(step);
    if (!worker)
        return;
    count_start(step->attempt, json_get_text(worker, "started"), -1);
    count_start(step->attempt, way, 1);
    set_text(worker, "started", way);
    json_object_set_new(worker, "why", text_in(step->event, "why"));
}

static void take_warm_start(const struct step *step)
{
    note_start(step, "warm");
}

/* That of a worker with no standby comes before its attempt's start, and waits in the record. */
static void take_cold_start(const struct step *step)
{
    json_t *early = json_object_get(step->record, "early_starts");
    if (step->attempt)
        note_start(step, "cold");
    else if (json_array_size(early) < MAX_WORKERS)
        json_array_append_new(early, json_pack("{si si so}", "attempt",
                                               whole_in(step->event, "attempt", -1), "rank",
                                               whole_in(step->event, "rank", -1), "why",
                                               text_in(step->event, "why")));
}

static void take_early_starts(json_t *record)
{
    json_t *early = json_object_get(record, "early_starts");
    struct step step = {.record = record, .attempt = last_of(json_object_get(record, "attempts"))};
    for (size_t i = 0; i < json_array_size(early); i++) {
        step.event = json_array_get(early, i);
        if (json_get_int(step.event, "attempt") == json_get_int(step.attempt, "number"))
            note_start(&step, "cold");
    }
    json_array_clear(early);
}

static void take_attempt_start(const struct step *step)
{
    const json_t *event = step->event;
    json_t *attempts = json_object_get(step->record, "attempts");
    json_t *workers = json_array();
    for (size_t i = 0; i < json_array_size(json_object_get(event, "pids")) && i < MAX_WORKERS; i++)
        json_array_append_new(workers, describe_worker(event, i));
    int number = whole_in(event, "attempt", -1);
    json_array_append_new(
        attempts,
        json_pack("{si si si si ss si sf so si si sn sn sn sn sn}", "number", number, "nodes",
                  whole_in(event, "nodes", json_get_int(step->record, "nodes")), "node_rank",
                  whole_in(event, "node_rank", json_get_int(step->record, "node_rank")), "restarts",
                  whole_in(event, "restarts", (int)json_array_size(attempts)), "store_host",
                  json_get_text(event, "store_host"), "store_port",
                  whole_in(event, "store_port", 0), "start", step->time, "workers", workers, "warm",
                  0, "cold", 0, "first_output", "last_output", "first_heartbeat", "last_heartbeat",
                  "step"));
    take_early_starts(step->record);
}

static void take_worker_exit(const struct step *step)
{
    json_object_set_new(worker_named(step), "exit",
                        json_pack("{sf si si}", "time", step->time, "exit_code",
                                  whole_in(step->event, "exit_code", 0), "signal",
                                  whole_in(step->event, "signal", 0)));
}

static void take_new_pid(const struct step *step)
{
    set_int(worker_named(step), "pid", whole_in(step->event, "pid", 0));
}

static void take_server_restart(const struct step *step)
{
    const json_t *event = step->event;
    json_t *restart =
        json_pack("{sf si si si so}", "time", step->time, "generation",
                  whole_in(event, "attempt", -1), "rank", whole_in(event, "rank", -1), "server",
                  whole_in(event, "server", -1), "checkpoint", text_in(event, "checkpoint"));
    set_time(restart, "lost_from", time_in(event, "lost_from"));
    set_time(restart, "lost_to", time_in(event, "lost_to"));
    json_array_append_new(json_object_get(step->record, "server_restarts"), restart);
    take_new_pid(step);
    json_object_set_new(worker_named(step), "exit", json_null());
}

static void take_signalling(const struct step *step)
{
    if (is_set(step->attempt, "signalled"))
        return;
    set_time(step->attempt, "signalled", step->time);
    if (time_in(step->attempt, "change_time") < step->time - CHANGE_ACTS_WITHIN)
        json_object_del(step->attempt, "change");
}

static void take_progress(const struct step *step)
{
    bool is_heartbeat = text_equal(json_get_text(step->event, "first"), "heartbeat");
    set_time(step->attempt, is_heartbeat ? "first_heartbeat" : "first_output", step->time);
}

static void take_attempt_end(const struct step *step)
{
    static const char *const signs[] = {"first_output", "last_output", "first_heartbeat",
                                        "last_heartbeat"};
    set_time(step->attempt, "end", step->time);
    for (size_t i = 0; i < COUNT_OF(signs); i++)
        set_time(step->attempt, signs[i], time_in(step->event, signs[i]));
    json_t *last_step = json_object_get(step->event, "step");
    json_object_set(step->attempt, "step", json_is_integer(last_step) ? last_step : json_null());
}

static const char *first_line(struct arena *arena, const char *text)
{
    return arena_strndup(arena, text, strcspn(text, "\n"));
}

static const char *cause_in_words(struct arena *arena, const json_t *event, const char *report)
{
    const json_t *hang = json_object_get(event, "hang");
    if (*json_get_text(hang, "summary"))
        return arena_printf(arena, "no progress for %.5g s: %s",
                            round(fmax(time_in(hang, "seconds"), 0) * 10) / 10,
                            first_line(arena, json_get_text(hang, "summary")));
    const char *heading = first_line(arena, report + strlen("longboat: "));
    const char *colon = strstr(heading, ": ");
    const char *what = colon ? colon + 2 : heading;
    const char *exception = json_get_text(json_object_get(event, "cause"), "exception");
    return *exception ? arena_printf(arena, "%s: %s", what, first_line(arena, exception)) : what;
}

static void take_failure(const struct step *step)
{
    const json_t *cause = json_object_get(step->event, "cause");
    const json_t *hang = json_object_get(step->event, "hang");
    const json_t *quoted = json_object_get(cause, "lines");
    json_t *lines = json_array();
    for (size_t i = 0; i < json_array_size(quoted) && i < MAX_QUOTED_LINES; i++)
        if (json_is_string(json_array_get(quoted, i)))
            json_array_append(lines, json_array_get(quoted, i));
    struct arena arena = {0};
    struct failure failure;
    failure_from_json(&arena, step->event, &failure);
    const char *report = failure_report(&arena, &failure);
    json_object_set_new(
        step->attempt, "failure",
        json_pack("{ss si si ss si ss so ss so}", "reason", json_get_text(cause, "reason"), "rank",
                  whole_in(cause, "rank", -1), "node_rank", whole_in(cause, "node_rank", 0), "host",
                  json_get_text(cause, "host"), "status", whole_in(step->event, "status", 1),
                  "exception", json_get_text(cause, "exception"), "lines", lines, "log",
                  json_get_text(cause, "log"), "report", json_text(report)));
    set_text(step->attempt, "cause", cause_in_words(&arena, step->event, report));
    set_time(step->attempt, "failed_after", time_in(step->event, "seconds"));
    set_time(step->attempt, "hung_for", time_in(hang, "seconds"));
    json_object_set_new(step->attempt, "hung_in_startup",
                        json_boolean(json_is_true(json_object_get(hang, "in_startup"))));
    arena_free(&arena);
}

/* A command has the workers stopped by the same event as a change of membership. */
static bool is_command(const char *what)
{
    return text_starts(what, "a restart was asked for") ||
           text_starts(what, "'longboat stop' was run");
}

static void take_change(const struct step *step)
{
    const char *what = json_get_text(step->event, "what");
    if (!is_command(what))
        json_array_append_new(json_object_get(step->record, "changes"),
                              json_pack("{sf ss}", "time", step->time, "what", what));
    bool is_over = is_set(step->attempt, "signalled") || is_set(step->attempt, "end");
    if (!is_over || !is_set(step->attempt, "change")) {
        set_text(step->attempt, "change", what);
        set_time(step->attempt, "change_time", step->time);
    }
}

static void take_request(const struct step *step)
{
    json_object_set_new(step->attempt, "requested", json_true());
}

static void take_setting_aside(const struct step *step)
{
    json_object_set_new(
        step->record, "set_aside",
        json_pack("{sf ss}", "time", step->time, "why", json_get_text(step->event, "why")));
}

static void take_late_rank(const struct step *step)
{
    const json_t *event = step->event;
    json_array_append_new(
        json_object_get(step->record, "late_ranks"),
        json_pack("{sf si si sf ss}", "time", step->time, "generation",
                  whole_in(event, "attempt", -1), "rank", whole_in(event, "rank", -1), "seconds",
                  fmax(time_in(event, "seconds"), 0), "text", json_get_text(event, "text")));
}

static void take_missed_heartbeats(const struct step *step)
{
    json_object_set_new(step->attempt, "expects_heartbeats", json_true());
}

static void take_hang_warning(const struct step *step)
{
    const json_t *event = step->event;
    double seconds = fmin(fmax(time_in(event, "seconds"), 0), step->time);
    json_array_append_new(json_object_get(step->record, "hang_warnings"),
                          json_pack("{sf si sf ss}", "time", step->time, "generation",
                                    whole_in(event, "attempt", -1), "seconds", seconds, "text",
                                    json_get_text(event, "summary")));
    if (!is_set(step->attempt, "silences"))
        json_object_set_new(step->attempt, "silences", json_array());
    json_array_append_new(json_object_get(step->attempt, "silences"),
                          json_pack("{sf sf}", "start", step->time - seconds, "time", step->time));
    if (json_is_true(json_object_get(event, "expects_heartbeats")))
        take_missed_heartbeats(step);
}

static void take_resumption(const struct step *step)
{
    json_t *silence = last_of(json_object_get(step->attempt, "silences"));
    set_time(silence, "end",
             fmin(time_in(silence, "start") + time_in(step->event, "seconds"), step->time));
}

static void take_sections(const struct step *step)
{
    const json_t *timed = json_object_get(step->event, "sections");
    const json_t *open = json_object_get(step->event, "open");
    json_t *sections = json_array(), *open_sections = json_array();
    for (size_t i = 0; i < json_array_size(timed) && i < MAX_SECTIONS; i++) {
        const json_t *section = json_array_get(timed, i);
        json_array_append_new(sections,
                              json_pack("{ss si sf sf}", "name", json_get_text(section, "name"),
                                        "count", whole_in(section, "count", 0), "seconds",
                                        fmax(time_in(section, "seconds"), 0), "longest",
                                        fmax(time_in(section, "longest"), 0)));
    }
    for (size_t i = 0; i < json_array_size(open) && i < MAX_WORKERS; i++) {
        const json_t *section = json_array_get(open, i);
        json_array_append_new(open_sections,
                              json_pack("{si ss sb}", "rank", whole_in(section, "rank", -1), "name",
                                        json_get_text(section, "name"), "has_timeout",
                                        json_is_true(json_object_get(section, "has_timeout"))));
    }
    json_object_set_new(step->attempt, "sections", sections);
    json_object_set_new(step->attempt, "open_sections", open_sections);
    set_time(step->attempt, "last_section", time_in(step->event, "last_change"));
}

static void take_job_end(const struct step *step)
{
    set_time(step->record, "end", step->time);
    set_int(step->record, "status", whole_in(step->event, "status", 0));
    set_text(step->record, "outcome", json_get_text(step->event, "outcome"));
    json_object_set_new(step->record, "error", text_in(step->event, "error"));
}

static const struct {
    const char *name;
    void (*take)(const struct step *step);
} takers[] = {
    {"job_started", take_job_start},
    {"attempt_started", take_attempt_start},
    {"worker_started_warm", take_warm_start},
    {"worker_started_cold", take_cold_start},
    {"worker_replaced", take_new_pid},
    {"worker_exited", take_worker_exit},
    {"server_restarted", take_server_restart},
    {"workers_signalled", take_signalling},
    {"attempt_progressed", take_progress},
    {"attempt_ended", take_attempt_end},
    {"attempt_failed", take_failure},
    {"membership_changed", take_change},
    {"restart_requested", take_request},
    {"node_set_aside", take_setting_aside},
    {"rank_late", take_late_rank},
    {"heartbeats_missed", take_missed_heartbeats},
    {"hang_warning", take_hang_warning},
    {"progress_resumed", take_resumption},
    {"sections_timed", take_sections},
    {"job_ended", take_job_end},
};

/* jansson sets nothing in NULL, so an event about an attempt that never ran here has no effect. */
void history_take_event(json_t *record, const json_t *event, double time)
{
    struct step step = {record, last_of(json_object_get(record, "attempts")), event, time};
    if (json_object_get(event, "attempt") &&
        whole_in(event, "attempt", -1) != json_get_int(step.attempt, "number"))
        step.attempt = NULL;
    set_time(record, "last", fmax(time_in(record, "last"), time));
    for (size_t i = 0; i < COUNT_OF(takers); i++)
        if (text_equal(takers[i].name, json_get_text(event, "event")))
            takers[i].take(&step);
}
