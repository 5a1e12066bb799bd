#include "supervise/job_events.h"

#include "base/json.h"
#include "base/log.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/run_id.h"
#include "observe/failure_report.h"
#include "supervise/failure/error_file.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

void job_events_job_started(const struct supervisor_state *supervisor)
{
    const struct job_spec *spec = supervisor->spec;
    bool is_dynamic = spec->rdzv.has_assigned_ranks;
    millis window = spec->restarts.window;
    struct generation known;
    generation_init(&known, spec);
    events_add(
        supervisor->events, "job_started",
        json_pack("{ss ss ss so so si so si si si si so so so sb si so so so so}", "longboat",
                  LONGBOAT_VERSION, "name", spec->name, "dialect", spec->dialect->name, "job_id",
                  json_text(spec->job_id), "host", json_text(spec->host), "pid",
                  (int)supervisor->launcher, "script", json_text(spec->command.script), "nodes",
                  is_dynamic ? spec->rdzv.max_nodes : known.nodes, "node_rank",
                  is_dynamic ? spec->rdzv.rank : known.node_rank, "workers", spec->workers,
                  "max_restarts", spec->restarts.max_restarts, "log_dir",
                  json_text(supervisor->dirs->logs), "roles", roles_to_json(&known.roles),
                  "control", json_text(spec->temp_dir), "standby", supervisor->standbys != NULL,
                  "min_nodes", is_dynamic ? spec->rdzv.min_nodes : known.nodes, "submission",
                  json_text(spec->submission), "job_name", json_text(spec->job_name), "node_sizes",
                  json_text(spec->rdzv.node_sizes), "restart_window",
                  window ? json_real(clock_seconds(window)) : json_null()));
    generation_close(&known);
}

void job_events_generation_started(const struct supervisor_state *supervisor,
                                   const struct generation *generation)
{
    if (supervisor->spec->rdzv.mode != RDZV_NONE)
        log_info("generation %d starts: this is node %d of %d, at %s", generation->number,
                 generation->node_rank, generation->nodes, generation->address);
}

void job_events_attempt_started(struct attempt *attempt)
{
    const struct generation *generation = attempt->generation;
    struct worker_logs *logs = arena_alloc(&attempt->arena, (size_t)attempt->started, sizeof *logs);
    json_t *pids = json_array();
    json_t *ranks = json_array();
    json_t *paths = json_array();
    for (int i = 0; i < attempt->started; i++) {
        json_t *pair = json_array();
        for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
            const struct stream *stream = attempt->workers[i].streams[channel];
            logs[i].of[channel] = stream ? stream->log : NULL;
            json_array_append_new(pair, json_text(logfile_path(logs[i].of[channel])));
        }
        json_array_append_new(paths, pair);
        json_array_append_new(pids, json_integer(attempt->workers[i].pid));
        json_array_append_new(ranks, json_integer(generation->ranks[i]));
    }
    json_t *fields =
        json_pack("{si so si si so si si si so so so ss}", "attempt", generation->number,
                  "store_host", json_text(generation->store_host), "store_port",
                  generation->store_port, "first_rank", generation->ranks[0], "pids", pids,
                  "restarts", generation->restarts, "nodes", generation->nodes, "node_rank",
                  generation->node_rank, "roles", roles_to_json(&generation->roles), "ranks", ranks,
                  "logs", paths, "run_id", run_id_format(&attempt->arena, generation->run_id));
    events_add_with_offsets(attempt->supervisor->events, "attempt_started", fields, logs,
                            attempt->started);
}

static json_t *wall_time_of(millis at)
{
    return at ? json_real(clock_wall() - clock_seconds(clock_now() - at)) : json_null();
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

static void record_sections(const struct attempt *attempt, const struct worker_activity *activity)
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
    if (slowest.count > 0)
        events_add(attempt->supervisor->events, "sections_timed",
                   json_pack("{si so sO so}", "attempt", attempt->generation->number, "sections",
                             totals_to_json(&slowest), "open", open, "last_change",
                             wall_time_of(activity->section_changed_at)));
    free(slowest.items);
    json_decref(open);
}

void job_events_attempt_ended(const struct attempt *attempt, const struct worker_activity *activity)
{
    record_sections(attempt, activity);
    events_add(
        attempt->supervisor->events, "attempt_ended",
        json_pack("{si so so so so so}", "attempt", attempt->generation->number, "first_output",
                  wall_time_of(activity->output.first), "last_output",
                  wall_time_of(activity->output.last), "first_heartbeat",
                  wall_time_of(activity->heartbeats.first), "last_heartbeat",
                  wall_time_of(activity->heartbeats.last), "step",
                  activity->heartbeats.last ? json_integer(activity->latest.step) : json_null()));
}

void job_events_workers_signalled(const struct attempt *attempt, int signal)
{
    events_add(attempt->supervisor->events, "workers_signalled",
               json_pack("{si si}", "attempt", attempt->generation->number, "signal", signal));
}

void job_events_waiting(struct attempt *attempt, const struct runner_fsm *fsm,
                        millis lease_kills_at, bool may_be_stuck)
{
    const char *survivors = attempt_describe_survivors(attempt);
    bool cut_short = fsm->state == RUNNER_STOPPING && lease_kills_at < fsm->deadline;
    double left =
        clock_seconds(clock_later((cut_short ? lease_kills_at : fsm->deadline) - clock_now(), 0));
    if (fsm->state == RUNNER_AWAITING_CAUSE && attempt->generation->last_error.status)
        log_info("a rank has failed again; waiting %.0f s more to see whether %s will too", left,
                 survivors);
    else if (fsm->state == RUNNER_AWAITING_CAUSE)
        log_info("a rank has lost its peers; waiting %.0f s more for %s to show why", left,
                 survivors);
    else if (fsm->state == RUNNER_AWAITING_HELPERS)
        log_info(
            "the trainers have finished; waiting %.0f s more for %s to exit (--server-timeout)",
            left, survivors);
    else if (fsm->state == RUNNER_STOPPING && fsm->attempt.saving_at != NEVER && !cut_short)
        log_info("waiting for %s, for as long as the save of the tables makes progress", survivors);
    else if (fsm->state == RUNNER_STOPPING)
        log_info("waiting for %s to exit after %s; SIGKILL follows in %.0f s (--%s-timeout)%s",
                 survivors, signal_name(fsm->attempt.signal), left, cut_short ? "node" : "shutdown",
                 may_be_stuck ? ", or sooner for a worker that is stuck" : "");
    else
        log_warning("waiting %.0f s more for %s to die of SIGKILL (--kill-timeout)", left,
                    survivors);
}

/* If the RESTART or END message carries one. */
static void record_failure(const struct supervisor_state *supervisor, const struct message *message,
                           const struct error_source *error_source)
{
    const struct failure *failure = message->decision.failure;
    if (!failure)
        return;
    struct arena arena = {0};
    const char *report = failure_report(&arena, failure);
    const char *destination =
        env_get_or(&supervisor->spec->inherited, "TORCHELASTIC_ERROR_FILE", NULL);
    if (destination && message->kind == MESSAGE_END)
        error_file_pass_on(supervisor->writes,
                           failure->quoted_rank == error_source->rank ? error_source->error_file
                                                                      : NULL,
                           destination, failure->status, report);
    events_add(supervisor->events, "attempt_failed", failure_to_json(failure));
    display_announce(supervisor->display, report);
    arena_free(&arena);
}

void job_events_record_message(const struct supervisor_state *supervisor,
                               const struct message *message,
                               const struct error_source *error_source)
{
    enum message_kind kind = message->kind;
    const char *text = message->text;
    if (kind == MESSAGE_RESTART || kind == MESSAGE_END)
        record_failure(supervisor, message, error_source);
    if (kind == MESSAGE_STOP && message->stop_cause == STOP_ON_REQUEST)
        events_add(supervisor->events, "restart_requested", json_object());
    if (kind == MESSAGE_QUARANTINE) {
        events_add(supervisor->events, "node_set_aside", json_pack("{so}", "why", json_text(text)));
        if (supervisor->spec->rdzv.mode != RDZV_NONE)
            log_warning("this node is set aside, and runs no more workers in this job: %s", text);
    }
    if (text_is_blank(text))
        return;
    if (kind == MESSAGE_NOTICE && !message->value) {
        log_info("%s", text);
    } else if (kind == MESSAGE_NOTICE || kind == MESSAGE_STOP || kind == MESSAGE_RESTART) {
        events_add(supervisor->events, "membership_changed",
                   json_pack("{so}", "what", json_text(text)));
        log_warning("%s", text);
    }
}

static void log_stop_by_signal(const struct message *end, int own_signal, bool has_other_nodes)
{
    const char *name = signal_name(end->decision.status - STATUS_SIGNAL_BASE);
    if (!own_signal && end->decision.status == STATUS_SIGNAL_BASE + SIGKILL)
        log_warning("the launcher was killed, and %s with it",
                    has_other_nodes ? "its workers" : "the job");
    else if (!has_other_nodes)
        log_warning("job stopped by %s", name);
    else if (text_is_blank(end->text))
        log_warning("this node left the job on %s", name);
    else
        log_warning("job stopped by %s: %s", name, end->text);
}

json_t *job_events_job_ended(const struct supervisor_state *supervisor, const struct message *end,
                             const struct error *error, int own_signal)
{
    enum outcome outcome = end->decision.outcome;
    const char *text = outcome == OUTCOME_SIGNALLED || text_is_blank(end->text) ? NULL : end->text;
    if (error->kind)
        text = error->message;
    /* After a failure, the report is the last thing on the console. */
    supervisor->events->shown &= outcome != OUTCOME_FAILED && outcome != OUTCOME_FATAL_STATUS;
    json_t *fields = json_pack("{si ss so}", "status", end->decision.status, "outcome",
                               outcome_name(outcome), "error", json_text(text));
    events_add(supervisor->events, "job_ended", json_incref(fields));
    if (text)
        log_error("%s", text);
    else if (outcome == OUTCOME_SIGNALLED)
        log_stop_by_signal(end, own_signal, supervisor->spec->rdzv.mode != RDZV_NONE);
    return fields;
}
