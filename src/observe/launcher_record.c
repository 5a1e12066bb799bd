#include "observe/launcher_record.h"

#include "base/array.h"
#include "base/line_splitter.h"
#include "base/text.h"
#include "observe/events.h"
#include "observe/roles_json.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

enum {
    MAX_EVENT_NUMBER = 1 << 30,
    MAX_RECORDED_WORKERS = 1 << 16,
    MAX_RECORDED_RANKS = 1 << 20,
    MAX_RECORDED_SECTIONS = 256,
    MAX_RECORDED_STATE_RUNS = 1024,
};

/* A membership change longer ago than this is not why workers are stopped, unless it says so. */
static const double MAX_CHANGE_TO_STOP_SECONDS = 1;
/* Between hosts. More would join a job to a rerun that follows it at once. */
static const double MAX_CLOCK_SKEW_SECONDS = 2;

/* A worker with no standby has its cold start recorded before its attempt's start. */
struct early_cold_start {
    int generation, rank;
    const char *why;
};

/* An event that is being added to a record. */
struct event_input {
    struct launcher_record *record;
    struct arena *arena;
    const json_t *json;
    double time;
    int generation;
    /* The latest. If the event is about one that never ran here, a dummy that is thrown away. */
    struct attempt_record *attempt;
    bool has_attempt;
    struct worker_record *worker; /* of that attempt and the event's rank, or a dummy */
};

static int int_or(const json_t *value, int fallback)
{
    json_int_t number = json_integer_value(value);
    bool ok = json_is_integer(value) && number >= 0 && number < MAX_EVENT_NUMBER;
    return ok ? (int)number : fallback;
}

static int get_int(const json_t *object, const char *key, int fallback)
{
    return int_or(json_object_get(object, key), fallback);
}

static double get_seconds(const json_t *object, const char *key)
{
    const json_t *value = json_object_get(object, key);
    double seconds = json_number_value(value);
    return json_is_number(value) && seconds >= 0 && seconds < 1e11 ? seconds : NAN;
}

static const char *text_or_null(struct arena *arena, const json_t *value)
{
    return json_is_string(value) ? arena_strdup(arena, json_string_value(value)) : NULL;
}

static const char *get_text(const struct event_input *event, const char *key)
{
    return arena_strdup(event->arena, json_get_text(event->json, key));
}

static const char *get_text_or_null(const struct event_input *event, const char *key)
{
    return text_or_null(event->arena, json_object_get(event->json, key));
}

static void add_incident(const struct event_input *event, struct incident incident)
{
    struct incidents *list = &event->record->incidents[incident.kind];
    incident.time = event->time;
    incident.generation = event->generation;
    *ARRAY_ADD(event->arena, list->items, list->count) = incident;
}

static struct worker_record *find_worker(const struct attempt_record *attempt, int rank)
{
    for (int i = 0; i < attempt->worker_count; i++)
        if (attempt->workers[i].rank == rank)
            return &attempt->workers[i];
    return NULL;
}

static void on_job_started(const struct event_input *event)
{
    struct launcher_record *record = event->record;
    if (launcher_record_has_job(record))
        return;
    record->start = event->time;
    record->name = get_text(event, "name");
    record->host = get_text(event, "host");
    record->job_name = get_text_or_null(event, "job_name");
    record->job_id = get_text(event, "job_id");
    record->submission = get_text(event, "submission");
    record->script = get_text(event, "script");
    record->dialect = get_text(event, "dialect");
    record->log_dir = get_text(event, "log_dir");
    record->control = get_text(event, "control");
    record->pid = get_int(event->json, "pid", 0);
    record->max_nodes = get_int(event->json, "nodes", 1);
    record->min_nodes = get_int(event->json, "min_nodes", record->max_nodes);
    record->max_restarts = get_int(event->json, "max_restarts", 0);
    record->node_rank = get_int(event->json, "node_rank", -1);
    record->node_sizes = get_text_or_null(event, "node_sizes");
    double window = json_number_value(json_object_get(event->json, "restart_window"));
    record->restart_window = window > 0 && window < INT_MAX ? window : 0;
}

static void add_workers(const struct event_input *event, struct attempt_record *attempt)
{
    const json_t *pids = json_object_get(event->json, "pids");
    const json_t *ranks = json_object_get(event->json, "ranks");
    int first_rank = get_int(event->json, "first_rank", 0);
    struct role_counts roles = roles_from_json(event->json);
    size_t count = MIN(json_array_size(pids), MAX_RECORDED_WORKERS);
    attempt->workers = arena_alloc(event->arena, count, sizeof *attempt->workers);
    attempt->worker_count = (int)count;
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++)
        attempt->rank_count = MIN(attempt->rank_count + roles.of[role], MAX_RECORDED_RANKS);
    for (size_t i = 0; i < count; i++) {
        const json_t *logs = json_array_get(json_object_get(event->json, "logs"), i);
        const json_t *offsets = json_array_get(json_object_get(event->json, "log_offsets"), i);
        int rank = int_or(json_array_get(ranks, i), first_rank + (int)i);
        struct worker_record *worker = &attempt->workers[i];
        *worker = (struct worker_record){.rank = rank,
                                         .role = role_of_rank_or_trainer(&roles, rank),
                                         .pid = int_or(json_array_get(pids, i), 0),
                                         .exited_at = NAN};
        for (size_t channel = 0; channel < COUNT_OF(worker->logs); channel++) {
            json_int_t offset = json_integer_value(json_array_get(offsets, channel));
            worker->logs[channel] = text_or_null(event->arena, json_array_get(logs, channel));
            worker->log_offsets[channel] = offset > 0 ? offset : 0;
        }
    }
}

static void mark_cold(struct worker_record *worker, const char *why)
{
    if (!worker)
        return;
    worker->start = WORKER_START_COLD;
    worker->why_cold = why;
}

static void on_attempt_started(const struct event_input *event)
{
    struct launcher_record *record = event->record;
    struct attempt_record attempt = {
        .generation = event->generation,
        .store_port = get_int(event->json, "store_port", 0),
        .nodes = get_int(event->json, "nodes", record->max_nodes),
        .node_rank = get_int(event->json, "node_rank", record->node_rank),
        .restarts = get_int(event->json, "restarts", record->attempt_count),
        .start = event->time,
        .signalled_at = NAN,
        .end = NAN,
        .first_output = NAN,
        .last_output = NAN,
        .first_heartbeat = NAN,
        .last_heartbeat = NAN,
        .last_section_change = NAN,
        .step = NO_STEP,
        .failed_after = NAN,
        .hung_for = NAN,
        .changed_at = NAN,
    };
    if (!record->omits_workers)
        add_workers(event, &attempt);
    for (int i = 0; i < record->early_cold_start_count; i++) {
        const struct early_cold_start *early = &record->early_cold_starts[i];
        if (early->generation == attempt.generation)
            mark_cold(find_worker(&attempt, early->rank), early->why);
    }
    record->early_cold_start_count = 0;
    *ARRAY_ADD(event->arena, record->attempts, record->attempt_count) = attempt;
}

static void on_worker_started_warm(const struct event_input *event)
{
    event->worker->start = WORKER_START_WARM;
    event->worker->why_cold = NULL;
}

/* This may follow a warm start of the same worker. */
static void on_worker_started_cold(const struct event_input *event)
{
    struct launcher_record *record = event->record;
    if (record->omits_workers)
        return;
    const char *why = get_text_or_null(event, "why");
    if (event->has_attempt)
        mark_cold(event->worker, why);
    else if (record->early_cold_start_count < MAX_RECORDED_WORKERS)
        *ARRAY_ADD(event->arena, record->early_cold_starts,
                   record->early_cold_start_count) = (struct early_cold_start){
            .generation = event->generation, .rank = get_int(event->json, "rank", -1), .why = why};
}

static void on_worker_replaced(const struct event_input *event)
{
    event->worker->pid = get_int(event->json, "pid", 0);
}

static void on_worker_exited(const struct event_input *event)
{
    event->worker->exited_at = event->time;
    event->worker->exit_code = get_int(event->json, "exit_code", 0);
    event->worker->signal = get_int(event->json, "signal", 0);
}

static void on_server_restarted(const struct event_input *event)
{
    double lost = get_seconds(event->json, "lost_to") - get_seconds(event->json, "lost_from");
    add_incident(event, (struct incident){.kind = INCIDENT_SERVER_RESTART,
                                          .subject = get_int(event->json, "server", -1),
                                          .seconds = lost < 0 ? 0 : lost,
                                          .text = get_text_or_null(event, "checkpoint")});
    on_worker_replaced(event);
    event->worker->exited_at = NAN;
}

static void on_workers_signalled(const struct event_input *event)
{
    struct attempt_record *attempt = event->attempt;
    if (!isnan(attempt->signalled_at))
        return;
    attempt->signalled_at = event->time;
    /* The signal may have waited for a final snapshot of the training state. */
    bool was_for_change = attempt->change && strstr(attempt->change, "; stopping the workers");
    if (!was_for_change && attempt->changed_at < event->time - MAX_CHANGE_TO_STOP_SECONDS)
        attempt->change = NULL;
}

static void on_attempt_progressed(const struct event_input *event)
{
    if (text_equal(json_get_text(event->json, "first"), "heartbeat"))
        event->attempt->first_heartbeat = event->time;
    else
        event->attempt->first_output = event->time;
}

static void on_attempt_ended(const struct event_input *event)
{
    struct attempt_record *attempt = event->attempt;
    const json_t *step = json_object_get(event->json, "step");
    attempt->end = event->time;
    attempt->first_output = get_seconds(event->json, "first_output");
    attempt->last_output = get_seconds(event->json, "last_output");
    attempt->first_heartbeat = get_seconds(event->json, "first_heartbeat");
    attempt->last_heartbeat = get_seconds(event->json, "last_heartbeat");
    attempt->step = json_is_integer(step) ? json_integer_value(step) : NO_STEP;
}

static void on_attempt_failed(const struct event_input *event)
{
    struct failure *failure = arena_alloc(event->arena, 1, sizeof *failure);
    failure_from_json(event->arena, event->json, failure);
    event->attempt->failure = failure;
    event->attempt->failed_after = get_seconds(event->json, "seconds");
    event->attempt->hung_for = get_seconds(json_object_get(event->json, "hang"), "seconds");
}

/* The format records `longboat restart` and `longboat stop` as membership changes, and has only
 * these fixed texts to mark them. */
static bool is_user_command(const char *what)
{
    return text_starts(what, "a restart was asked for") ||
           text_starts(what, "'longboat stop' was run");
}

static void on_membership_changed(const struct event_input *event)
{
    struct attempt_record *attempt = event->attempt;
    const char *what = get_text(event, "what");
    if (!is_user_command(what))
        add_incident(event, (struct incident){.kind = INCIDENT_MEMBERSHIP_CHANGE, .text = what});
    bool is_running = isnan(attempt->signalled_at) && isnan(attempt->end);
    if (is_running || !attempt->change) {
        attempt->change = what;
        attempt->changed_at = event->time;
    }
}

static void on_restart_requested(const struct event_input *event)
{
    event->attempt->restart_requested = true;
}

static void on_node_set_aside(const struct event_input *event)
{
    event->record->set_aside_at = event->time;
    event->record->why_set_aside = get_text(event, "why");
}

static void on_rank_late(const struct event_input *event)
{
    add_incident(event, (struct incident){.kind = INCIDENT_STRAGGLER,
                                          .subject = get_int(event->json, "rank", -1),
                                          .seconds = fmax(get_seconds(event->json, "seconds"), 0),
                                          .text = get_text(event, "text")});
}

static void on_heartbeats_missed(const struct event_input *event)
{
    event->attempt->expects_heartbeats = true;
}

static void on_hang_warning(const struct event_input *event)
{
    struct attempt_record *attempt = event->attempt;
    double seconds = fmin(fmax(get_seconds(event->json, "seconds"), 0), event->time);
    add_incident(event, (struct incident){.kind = INCIDENT_HANG_WARNING,
                                          .seconds = seconds,
                                          .text = get_text(event, "summary")});
    *ARRAY_ADD(event->arena, attempt->stalls, attempt->stall_count) =
        (struct stall){.start = event->time - seconds, .warned_at = event->time, .end = NAN};
    if (json_is_true(json_object_get(event->json, "expects_heartbeats")))
        attempt->expects_heartbeats = true;
}

static void on_progress_resumed(const struct event_input *event)
{
    if (event->attempt->stall_count == 0)
        return;
    struct stall *stall = &event->attempt->stalls[event->attempt->stall_count - 1];
    stall->end = fmin(stall->start + get_seconds(event->json, "seconds"), event->time);
}

static void on_sections_timed(const struct event_input *event)
{
    struct attempt_record *attempt = event->attempt;
    struct arena *arena = event->arena;
    const json_t *timed = json_object_get(event->json, "sections");
    const json_t *open = json_object_get(event->json, "open");
    attempt->section_count = attempt->unfinished_section_count = 0;
    attempt->last_section_change = get_seconds(event->json, "last_change");
    for (size_t i = 0; i < json_array_size(timed) && i < MAX_RECORDED_SECTIONS; i++) {
        const json_t *section = json_array_get(timed, i);
        *ARRAY_ADD(arena, attempt->sections, attempt->section_count) =
            (struct timed_section){.name = arena_strdup(arena, json_get_text(section, "name")),
                                   .count = get_int(section, "count", 0),
                                   .seconds = fmax(get_seconds(section, "seconds"), 0),
                                   .longest = fmax(get_seconds(section, "longest"), 0)};
    }
    for (size_t i = 0; i < json_array_size(open) && i < MAX_RECORDED_WORKERS; i++) {
        const json_t *section = json_array_get(open, i);
        *ARRAY_ADD(arena, attempt->unfinished_sections, attempt->unfinished_section_count) =
            (struct unfinished_section){.name = arena_strdup(arena, json_get_text(section, "name")),
                                        .rank = get_int(section, "rank", -1),
                                        .has_timeout =
                                            json_is_true(json_object_get(section, "has_timeout"))};
    }
}

static int64_t get_step(const json_t *object, const char *key)
{
    const json_t *step = json_object_get(object, key);
    return json_is_integer(step) && json_integer_value(step) >= 0 ? json_integer_value(step) : -1;
}

static void on_state_restored(const struct event_input *event)
{
    struct attempt_record *attempt = event->attempt;
    struct state_run run = {.dir = get_text(event, "dir"),
                            .source = get_text(event, "source"),
                            .first_step = MAX(get_step(event->json, "step"), 0),
                            .last_step = -1,
                            .restored_at = event->time,
                            .committed_at = NAN};
    if (attempt->state_run_count == MAX_RECORDED_STATE_RUNS)
        attempt->state_runs[attempt->state_run_count - 1] = run;
    else
        *ARRAY_ADD(event->arena, attempt->state_runs, attempt->state_run_count) = run;
    struct state_status *state = &event->record->state;
    *state = state_status_none();
    state->dir = run.dir;
    state->disk_step = get_step(event->json, "disk_step");
    if (text_equal(run.source, "memory") || text_equal(run.source, "peer"))
        state->memory_step = run.first_step;
    event->record->state_changed_at = event->time;
}

/* The record's, or a dummy if the event is about a directory that the script has left. */
static struct state_status *changed_state(const struct event_input *event,
                                          struct state_status *dummy)
{
    struct launcher_record *record = event->record;
    if (!record->state.dir || !text_equal(record->state.dir, json_get_text(event->json, "dir")))
        return dummy;
    record->state_changed_at = event->time;
    return &record->state;
}

static void on_state_progress(const struct event_input *event)
{
    struct state_status dummy, *state = changed_state(event, &dummy);
    state->memory_step = get_step(event->json, "memory_step");
    state->disk_step = get_step(event->json, "disk_step");
    for (int i = event->attempt->state_run_count; i-- > 0;) {
        struct state_run *run = &event->attempt->state_runs[i];
        if (!text_equal(run->dir, json_get_text(event->json, "dir")))
            continue;
        run->last_step = MAX(get_step(event->json, "last_step"), run->first_step);
        run->committed_at = run->restored_at + fmax(get_seconds(event->json, "seconds"), 0);
        break;
    }
}

static void on_state_saved(const struct event_input *event)
{
    struct state_status dummy, *state = changed_state(event, &dummy);
    state->disk_step = get_step(event->json, "step");
    state->save_error = NULL;
}

static void on_state_save_failed(const struct event_input *event)
{
    struct state_status dummy;
    changed_state(event, &dummy)->save_error = get_text(event, "error");
}

static void on_job_ended(const struct event_input *event)
{
    event->record->end = event->time;
    event->record->status = get_int(event->json, "status", 0);
    event->record->outcome = get_text(event, "outcome");
    event->record->error = get_text_or_null(event, "error");
}

static const struct {
    const char *name;
    void (*handle)(const struct event_input *event);
} handlers[] = {
    {"job_started", on_job_started},
    {"attempt_started", on_attempt_started},
    {"worker_started_warm", on_worker_started_warm},
    {"worker_started_cold", on_worker_started_cold},
    {"worker_replaced", on_worker_replaced},
    {"worker_exited", on_worker_exited},
    {"server_restarted", on_server_restarted},
    {"workers_signalled", on_workers_signalled},
    {"attempt_progressed", on_attempt_progressed},
    {"attempt_ended", on_attempt_ended},
    {"attempt_failed", on_attempt_failed},
    {"membership_changed", on_membership_changed},
    {"restart_requested", on_restart_requested},
    {"node_set_aside", on_node_set_aside},
    {"rank_late", on_rank_late},
    {"heartbeats_missed", on_heartbeats_missed},
    {"hang_warning", on_hang_warning},
    {"progress_resumed", on_progress_resumed},
    {"sections_timed", on_sections_timed},
    {"state_restored", on_state_restored},
    {"state_progress", on_state_progress},
    {"state_saved", on_state_saved},
    {"state_save_failed", on_state_save_failed},
    {"job_ended", on_job_ended},
};

static void add_event(struct launcher_record *record, const json_t *json, double time)
{
    struct event_input event = {.record = record,
                                .arena = record->arena,
                                .json = json,
                                .time = time,
                                .generation = get_int(json, "attempt", -1),
                                .attempt = &(struct attempt_record){0}};
    if (record->attempt_count > 0) {
        struct attempt_record *latest = &record->attempts[record->attempt_count - 1];
        event.has_attempt =
            !json_object_get(json, "attempt") || event.generation == latest->generation;
        if (event.has_attempt)
            event.attempt = latest;
    }
    struct worker_record dummy, *worker = find_worker(event.attempt, get_int(json, "rank", -1));
    event.worker = worker ? worker : &dummy;
    record->last_event = fmax(record->last_event, time);
    const char *name = json_get_text(json, "event");
    for (size_t i = 0; i < COUNT_OF(handlers); i++)
        if (text_equal(handlers[i].name, name))
            handlers[i].handle(&event);
}

static bool is_blank(struct text_line line)
{
    for (size_t i = 0; i < line.length; i++)
        if (line.text[i] != ' ' && line.text[i] != '\t' && line.text[i] != '\r')
            return false;
    return true;
}

static bool parse_line(struct launcher_record *record, struct text_line line, const char *source,
                       struct error *error)
{
    size_t mark = strlen(BYTE_ORDER_MARK);
    if (line.length >= mark && memcmp(line.text, BYTE_ORDER_MARK, mark) == 0) {
        line.text += mark;
        line.length -= mark;
    }
    if (is_blank(line))
        return true;
    json_t *json = json_loadb(line.text, line.length, 0, NULL);
    json_int_t version = json_integer_value(json_object_get(json, "version"));
    double time = get_seconds(json, "time");
    if (version == EVENTS_VERSION && !isnan(time))
        add_event(record, json, time);
    else
        record->damaged_lines++;
    json_decref(json);
    if (version > EVENTS_VERSION)
        return fail_invalid(error,
                            "%s has events of version %lld, and this Longboat reads version %d; "
                            "use a newer release",
                            source, (long long)version, EVENTS_VERSION);
    return true;
}

struct launcher_record *launcher_record_new(struct arena *arena)
{
    struct launcher_record *record = arena_alloc(arena, 1, sizeof *record);
    record->arena = arena;
    record->start = record->set_aside_at = record->last_event = record->end = NAN;
    record->status = -1;
    record->state = state_status_none();
    return record;
}

ssize_t launcher_record_parse(struct launcher_record *record, const char *bytes, size_t length,
                              const char *source, struct error *error)
{
    struct line_splitter lines = {.max_length = MAX_EVENT_LINE_BYTES};
    struct text_line line;
    line_splitter_feed(&lines, bytes, length);
    bool ok = true;
    while (ok && line_splitter_next(&lines, &line))
        ok = parse_line(record, line, source, error);
    if (line_splitter_flush(&lines, &line))
        length -= line.length;
    line_splitter_free(&lines);
    return ok ? (ssize_t)length : -1;
}

static bool parse_file(struct launcher_record *record, const char *path, struct error *error)
{
    struct stat info;
    if (stat(path, &info) < 0)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(info.st_mode))
        return fail_invalid(error, "cannot read %s: it is not a regular file", path);
    if (info.st_size > MAX_EVENT_FILE_BYTES)
        return fail_invalid(error, "%s is larger than the %d MiB of events that Longboat reads",
                            path, MAX_EVENT_FILE_BYTES >> 20);
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    /* By length, since a machine that crashed can leave zeros in the middle. */
    char *bytes = xrealloc(NULL, (size_t)info.st_size + 1);
    size_t length = fread(bytes, 1, (size_t)info.st_size, file);
    bytes[length] = '\n';
    bool ok = ferror(file) ? fail_invalid(error, "cannot read %s: %s", path, strerror(errno))
                           : launcher_record_parse(record, bytes, length + 1, path, error) >= 0;
    free(bytes);
    fclose(file);
    if (ok && !launcher_record_has_job(record))
        return fail_invalid(error, "%s is not a job's events: it has no job_started", path);
    return ok;
}

struct launcher_record *launcher_record_load(struct arena *arena, const char *path,
                                             struct error *error)
{
    struct launcher_record *record = launcher_record_new(arena);
    return parse_file(record, path, error) ? record : NULL;
}

bool launcher_record_has_job(const struct launcher_record *record)
{
    return !isnan(record->start);
}

/* A job of one node whose rank is assigned by a coordinator may still have spares. */
static bool is_standalone(const struct launcher_record *record)
{
    return record->max_nodes <= 1 && record->node_rank >= 0;
}

static bool lived_until(const struct launcher_record *record, double time)
{
    return (record->is_running && isnan(record->end)) || record->last_event >= time;
}

bool launcher_records_share_job(const struct launcher_record *a, const struct launcher_record *b)
{
    if (!launcher_record_has_job(a) || !launcher_record_has_job(b))
        return false;
    if (text_equal(a->name, b->name) && a->start == b->start)
        return true;
    double skew = text_equal(a->host, b->host) ? 0 : MAX_CLOCK_SKEW_SECONDS;
    if (!text_equal(a->job_id, b->job_id) || is_standalone(a) || is_standalone(b) ||
        !lived_until(a, b->start - skew) || !lived_until(b, a->start - skew))
        return false;
    for (int i = 0; i < a->attempt_count; i++)
        for (int j = 0; j < b->attempt_count; j++) {
            const struct attempt_record *ours = &a->attempts[i], *theirs = &b->attempts[j];
            if (ours->generation == theirs->generation)
                return ours->store_port == theirs->store_port && ours->nodes == theirs->nodes &&
                       ours->node_rank != theirs->node_rank;
        }
    /* They were never in one generation, as with a spare. */
    return text_equal(a->script, b->script) && text_equal(a->dialect, b->dialect) &&
           a->max_nodes == b->max_nodes;
}
