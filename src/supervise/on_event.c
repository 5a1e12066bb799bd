#include "supervise/on_event.h"

#include "base/json.h"
#include "base/signals.h"
#include "base/text.h"
#include "job/run_id.h"
#include "observe/failure_report.h"
#include "supervise/event_command.h"

#include <stdio.h>
#include <string.h>

static json_t *make_event(const char *name, json_t *fields, const char *text)
{
    json_t *event = event_new(name, fields);
    json_object_set_new(event, "text", json_text(text));
    return event;
}

/* Says which job it is, and queues the event. */
static void queue_event(const struct supervisor_state *supervisor, int64_t run_id, json_t *event)
{
    const struct job_spec *spec = supervisor->spec;
    struct arena arena = {0};
    const char *text = arena_printf(&arena, "%s: %s", spec->job_name ? spec->job_name : spec->name,
                                    json_get_text(event, "text"));
    json_object_update_new(event,
                           json_pack("{so so so ss so so}", "job_name", json_text(spec->job_name),
                                     "job_id", json_text(spec->job_id), "run_id",
                                     json_text(run_id ? run_id_format(&arena, run_id) : NULL),
                                     "name", spec->name, "host", json_text(spec->host), "text",
                                     json_text(text_printable_line(&arena, text))));
    event_command_add(supervisor->event_command, event);
    arena_free(&arena);
}

static void deliver(const struct on_event *on_event, json_t *event)
{
    const struct resume_info *resume = node_resume_info(on_event->node);
    queue_event(on_event->supervisor, resume->job ? resume->run_id : 0, event);
}

void on_event_send(const struct supervisor_state *supervisor, const char *name, json_t *fields,
                   const char *text)
{
    struct arena arena = {0};
    member_send(supervisor->member,
                (struct message){.kind = MESSAGE_EVENT,
                                 .payload = json_finish(make_event(name, fields, text), &arena)});
    arena_free(&arena);
}

static const char *describe_failure(struct arena *arena, const struct failure *failure)
{
    const struct failure_cause *cause = &failure->cause;
    const char *headline = failure_headline(arena, failure);
    if (cause->reason == REASON_HUNG)
        return arena_printf(arena, "%s: %s", headline, failure->hang.summary);
    return arena_printf(arena, "%s on %s%s%.300s", headline, cause->worker.host,
                        cause->exception ? ": " : "", cause->exception ? cause->exception : "");
}

static void report_failure(struct on_event *on_event, const struct failure *failure)
{
    struct arena arena = {0};
    snprintf(on_event->cause, sizeof on_event->cause, "%s", describe_failure(&arena, failure));
    const char *text =
        arena_printf(&arena, "attempt %d failed: %s", failure->attempt, on_event->cause);
    deliver(on_event, make_event("attempt_failed", failure_to_json(failure), text));
    arena_free(&arena);
}

static void report_change(const struct on_event *on_event, const char *what)
{
    deliver(on_event,
            make_event("membership_changed", json_pack("{so}", "what", json_text(what)), what));
}

/* Without a coordinator. Before its first generation a node may not know its rank or the host's,
 * and the same event twice is better than none. */
static bool speaks_for_job(const struct on_event *on_event)
{
    const struct rdzv_config *rdzv = &on_event->supervisor->spec->rdzv;
    const struct last_generation *last = &on_event->supervisor->member->last;
    if (last->generation < 0)
        return rdzv->rank <= 1;
    return last->node_rank == (last->host_rank == 0 && last->nodes > 1);
}

void on_event_note_member(struct on_event *on_event)
{
    const struct member *member = on_event->supervisor->member;
    if (member->state != MEMBER_FINISHED)
        on_event->has_coordinator = member->is_connected;
}

void on_event_receive(struct on_event *on_event, const struct message *message)
{
    if (!on_event->supervisor->event_command)
        return;
    on_event_note_member(on_event);
    if (message->kind == MESSAGE_START) {
        *on_event->cause = '\0';
    } else if (message->kind == MESSAGE_EVENT) {
        json_t *event = json_loads(message->payload, 0, NULL);
        if (json_is_object(event))
            deliver(on_event, json_incref(event));
        json_decref(event);
    } else if (message->kind == MESSAGE_DECISION) {
        on_event->reports_end = message->decision.outcome != OUTCOME_OPEN;
        if (message->decision.failure)
            report_failure(on_event, message->decision.failure);
        else if (!on_event->reports_end && !text_is_blank(message->text))
            report_change(on_event, message->text);
    } else if (message->kind == MESSAGE_STOP && !on_event->has_coordinator &&
               !text_is_blank(message->text) && speaks_for_job(on_event) &&
               !on_event->supervisor->member->ending.outcome) {
        report_change(on_event, message->text);
    }
}

void on_event_attempt_started(struct on_event *on_event)
{
    const struct generation *generation = node_generation(on_event->node);
    bool is_alone = on_event->supervisor->spec->rdzv.mode == RDZV_NONE;
    if (generation->number == 0 || (generation->node_rank > 0 && !is_alone))
        return;
    struct arena arena = {0};
    on_event_send(on_event->supervisor, "job_restarted",
                  json_pack("{si si si si}", "attempt", generation->number, "restarts",
                            generation->restarts, "max_restarts", generation->max_restarts, "nodes",
                            generation->nodes),
                  arena_printf(&arena, "restarted on %d node%s, as attempt %d", generation->nodes,
                               plural(generation->nodes), generation->number));
    arena_free(&arena);
}

static const char *describe_end(const struct on_event *on_event, struct arena *arena,
                                const struct decision *decision, const char *error)
{
    static const char prefix[] = "job failed: ";
    if (decision->outcome == OUTCOME_SUCCEEDED)
        return "succeeded";
    if (decision->outcome == OUTCOME_SIGNALLED)
        return arena_printf(arena, "stopped by %s",
                            signal_name(decision->status - STATUS_SIGNAL_BASE));
    const char *why = *error ? error : on_event->cause;
    return arena_printf(arena, "failed with status %d%s%s", decision->status, *why ? ": " : "",
                        why + (text_starts(why, prefix) ? strlen(prefix) : 0));
}

void on_event_job_ended(struct on_event *on_event, const struct decision *decision, json_t *fields)
{
    const struct supervisor_state *supervisor = on_event->supervisor;
    bool is_whole_job = supervisor->spec->rdzv.max_nodes <= 1 && !supervisor->member->is_spare;
    bool is_cut_off = !on_event->has_coordinator && speaks_for_job(on_event);
    if (!on_event->reports_end && !is_whole_job && !is_cut_off &&
        supervisor->spec->rdzv.mode != RDZV_NONE) {
        json_decref(fields);
        return;
    }
    struct arena arena = {0};
    const char *text = describe_end(on_event, &arena, decision, json_get_text(fields, "error"));
    deliver(on_event, make_event("job_ended", fields, text));
    arena_free(&arena);
}

void on_event_end_alone(const struct job_spec *spec, int status, enum outcome outcome,
                        const char *error)
{
    uv_loop_t loop;
    struct supervisor_state state = {.spec = spec, .loop = &loop};
    if (text_is_blank(spec->on_event.command) || uv_loop_init(&loop) < 0)
        return;
    getrlimit(RLIMIT_NOFILE, &state.worker_file_limit);
    state.event_command = event_command_new(&state);
    json_t *fields =
        json_pack("{si ss ss}", "status", status, "outcome", outcome_name(outcome), "error", error);
    queue_event(&state, 0, make_event("job_ended", fields, error));
    uv_run(&loop, UV_RUN_DEFAULT);
    event_command_free(state.event_command);
    uv_run(&loop, UV_RUN_DEFAULT); /* frees the closed handles */
    uv_loop_close(&loop);
}

void on_event_supervisor_lost(const struct job_spec *spec, const char *error)
{
    if (spec->rdzv.mode == RDZV_NONE || spec->rdzv.max_nodes <= 1)
        on_event_end_alone(spec, STATUS_INTERNAL, OUTCOME_FAILED, error);
}

void on_event_read_options(struct job_spec *spec, const struct options *options)
{
    bool is_dry_run = option(options, "dry-run")->number;
    spec->job_name = option(options, "name")->text;
    spec->on_event =
        (struct event_command_config){is_dry_run ? NULL : option(options, "on-event")->text,
                                      option(options, "on-event-timeout")->number};
}

int on_event_refuse(struct job_spec *spec, const struct options *options, const struct error *error)
{
    int status = error_report(error);
    on_event_read_options(spec, options); /* the error may have come before they were read */
    on_event_end_alone(spec, status, OUTCOME_START_FAILED, error->message);
    return status;
}
