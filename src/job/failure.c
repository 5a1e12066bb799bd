#include "job/failure.h"

#include "base/fields.h"
#include "base/range.h"
#include "base/text.h"
#include "job/restarts.h"

#include <limits.h>
#include <stdlib.h>

/* For times, sizes and sequence numbers: sums of them cannot overflow. */
#define MAX_WIDE_NUMBER (INT64_C(1) << 52)

enum {
    MAX_WORKERS_IN_ROLE = 1 << 28 /* so that their sum is an int */
};

static const char *const reason_names[] = {
    [REASON_EXIT] = "exit",
    [REASON_OUT_OF_MEMORY] = "out_of_memory",
    [REASON_LIKELY_OUT_OF_MEMORY] = "likely_out_of_memory",
    [REASON_HUNG] = "hung",
    [REASON_STUCK_RAISING] = "stuck_raising",
    [REASON_LEFT_EARLY] = "left_early",
    [REASON_LOST_PEER] = "lost_peer",
    [REASON_TIMED_OUT] = "timed_out",
    [REASON_UNKNOWN] = "unknown",
};

const char *failure_reason_name(enum failure_reason reason)
{
    return reason_names[reason];
}

struct failure_error_group {
    const char *exception; /* empty for none */
    struct buffer ranks;
};

void failure_errors_add(struct failure_error_groups *groups, const char *ranks,
                        const char *exception)
{
    if (!exception || groups->count >= MAX_FAILURE_ERRORS - 1)
        exception = "";
    int at = 0;
    while (at < groups->count && !text_equal(groups->items[at].exception, exception))
        at++;
    if (at == groups->count) {
        groups->items = xrealloc(groups->items, (size_t)++groups->count * sizeof *groups->items);
        groups->items[at] = (struct failure_error_group){.exception = exception};
    }
    buffer_printf(&groups->items[at].ranks, ",%s", ranks);
}

void failure_errors_finish(struct failure_error_groups *groups, struct arena *arena,
                           struct failure *failure)
{
    struct failure_error *errors = arena_alloc(arena, (size_t)groups->count, sizeof *errors);
    for (int i = 0; i < groups->count; i++) {
        struct failure_error_group *group = &groups->items[i];
        errors[i].ranks = ranges_normalize(arena, buffer_finish(&group->ranks, arena));
        errors[i].exception = *group->exception ? group->exception : NULL;
    }
    failure->errors = errors;
    failure->error_count = groups->count;
    free(groups->items);
    *groups = (struct failure_error_groups){0};
}

/* Each *_fields() function both writes and reads its struct. What is invalid keeps its default. */

static void text_field(struct fields *fields, const char *name, const char **value)
{
    *value = *value ? *value : "";
    field_text(fields, name, value);
}

static void nullable_text_field(struct fields *fields, const char *name, const char **value)
{
    field_text(fields, name, value);
    if (*value && !**value)
        *value = NULL;
    if (fields->writing && !*value)
        json_object_set_new(fields->object, name, json_null());
}

static void seconds_field(struct fields *fields, const char *name, double *value)
{
    field_double(fields, name, value);
    *value = *value > 0 && *value < (double)MAX_WIDE_NUMBER ? *value : 0;
}

static void worker_fields(struct fields *fields, struct worker_id *worker)
{
    field_int(fields, "rank", &worker->rank, 0, INT_MAX);
    field_int(fields, "local_rank", &worker->local_rank, 0, INT_MAX);
    field_int(fields, "node_rank", &worker->node_rank, 0, INT_MAX);
    text_field(fields, "host", &worker->host);
    field_int(fields, "pid", &worker->pid, 0, INT_MAX);
    nullable_text_field(fields, "log", &worker->log);
}

static void cause_fields(struct fields fields, struct failure_cause *cause)
{
    worker_fields(&fields, &cause->worker);
    cause->reason = (enum failure_reason)field_choice(
        &fields, "reason", (int)(fields.writing ? cause->reason : REASON_UNKNOWN), reason_names,
        COUNT_OF(reason_names));
    field_int(&fields, "exit_code", &cause->exit_code, 0, MAX_EXIT_STATUS);
    field_int(&fields, "signal", &cause->signal, 0, MAX_EXIT_STATUS);
    field_int(&fields, "oom_kills", &cause->oom_kills, 0, INT_MAX);
    nullable_text_field(&fields, "exception", &cause->exception);
    field_strings(&fields, "lines", &cause->lines);
    if (cause->lines.count > MAX_FAILURE_LINES)
        cause->lines = strlist_slice(&cause->lines, 0, MAX_FAILURE_LINES);
    if (!fields.writing || cause->peak_memory)
        field_int64(&fields, "peak_memory", &cause->peak_memory, 0, MAX_WIDE_NUMBER);
    if (!fields.writing || cause->was_stopped)
        field_bool(&fields, "was_stopped", &cause->was_stopped);
}

static void suspect_fields(struct fields *parent, struct failure *failure)
{
    struct failure_suspect *suspect = &failure->suspect;
    if (parent->writing && text_is_blank(suspect->ranks)) {
        json_object_set_new(parent->object, "suspect", json_null());
        return;
    }
    /* In the events of early releases, a suspect stands for all ranks that were stopped. */
    if (field_has(parent, "suspect"))
        *suspect = (struct failure_suspect){.ranks = failure->stopped, .was_stopped = true};
    struct fields fields = field_object(parent, "suspect");
    text_field(&fields, "ranks", &suspect->ranks);
    text_field(&fields, "other_stopped", &suspect->other_stopped);
    worker_fields(&fields, &suspect->worker);
    field_bool(&fields, "was_stopped", &suspect->was_stopped);
    field_bool(&fields, "is_outside", &suspect->is_outside);
    if (!fields.writing || !text_is_blank(suspect->where))
        text_field(&fields, "where", &suspect->where);
    if (!fields.writing || suspect->awaited)
        field_int64(&fields, "awaited", &suspect->awaited, 0, MAX_WIDE_NUMBER);
}

static void error_fields(struct fields *parent, struct failure *failure)
{
    failure->error_count = field_list(parent, "errors", failure->error_count, MAX_FAILURE_ERRORS);
    if (!parent->writing)
        failure->errors =
            arena_alloc(parent->arena, (size_t)failure->error_count, sizeof *failure->errors);
    for (int i = 0; i < failure->error_count; i++) {
        struct fields fields = field_item(parent, "errors", (size_t)i);
        nullable_text_field(&fields, "exception", &failure->errors[i].exception);
        text_field(&fields, "ranks", &failure->errors[i].ranks);
    }
}

static void role_fields(struct fields *parent, struct role_counts *roles)
{
    /* An event that names no roles is of a job that has only trainers. */
    if (!parent->writing && !field_has(parent, "roles"))
        roles->of[ROLE_TRAINER] = MAX_WORKERS_IN_ROLE;
    struct fields fields = field_object(parent, "roles");
    for (enum role role = ROLE_TRAINER; role < ROLE_COUNT; role++)
        if (!fields.writing || roles->of[role])
            field_int(&fields, role_name(role), &roles->of[role], 0, MAX_WORKERS_IN_ROLE);
}

static void hang_fields(struct fields fields, struct failure_hang *hang)
{
    seconds_field(&fields, "seconds", &hang->seconds);
    field_bool(&fields, "in_startup", &hang->in_startup);
    text_field(&fields, "summary", &hang->summary);
    field_bool(&fields, "is_clear", &hang->is_clear);
    nullable_text_field(&fields, "section", &hang->section);
}

static void next_fields(struct fields fields, struct failure_next *next)
{
    const char *actions[OUTCOME_COUNT];
    for (enum outcome outcome = OUTCOME_OPEN; outcome < OUTCOME_COUNT; outcome++)
        actions[outcome] = outcome_name(outcome);
    next->action = (enum outcome)field_choice(&fields, "action",
                                              (int)(fields.writing ? next->action : OUTCOME_FAILED),
                                              actions, OUTCOME_COUNT);
    field_int(&fields, "restarts", &next->restarts, 0, MAX_RESTARTS);
    field_int(&fields, "max_restarts", &next->max_restarts, 0, MAX_RESTARTS);
    if (!fields.writing || next->window > 0) {
        next->used = fields.writing ? next->used : next->restarts;
        seconds_field(&fields, "window", &next->window);
        field_int(&fields, "restarts_in_window", &next->used, 0, MAX_RESTARTS);
    }
    if (!fields.writing || next->is_repeated)
        field_bool(&fields, "same_error", &next->is_repeated);
    seconds_field(&fields, "delay", &next->delay);
    field_bool(&fields, "asked_for", &next->asked_for);
}

static void failure_fields(struct fields fields, struct failure *failure)
{
    field_int(&fields, "attempt", &failure->attempt, 0, INT_MAX);
    seconds_field(&fields, "seconds", &failure->seconds);
    field_int(&fields, "status", &failure->status, 0, MAX_EXIT_STATUS);
    cause_fields(field_object(&fields, "cause"), &failure->cause);
    field_int(&fields, "witness", &failure->quoted_rank, 0, INT_MAX);
    field_int(&fields, "nodes", &failure->nodes, 0, INT_MAX);
    role_fields(&fields, &failure->roles);
    text_field(&fields, "followed", &failure->followed);
    text_field(&fields, "also_failed", &failure->also_failed);
    text_field(&fields, "stopped", &failure->stopped);
    suspect_fields(&fields, failure);
    bool is_hang = failure->cause.reason == REASON_HUNG;
    if (!fields.writing || is_hang)
        hang_fields(field_object(&fields, "hang"), &failure->hang);
    if (!is_hang)
        error_fields(&fields, failure);
    next_fields(field_object(&fields, "next"), &failure->next);
}

static void candidate_fields(struct fields fields, struct suspect_candidate *candidate)
{
    int suspicion = (int)candidate->suspicion;
    worker_fields(&fields, &candidate->worker);
    field_bool(&fields, "was_stopped", &candidate->was_stopped);
    field_int(&fields, "suspicion", &suspicion, SUSPICION_NONE, SUSPICION_STUCK);
    candidate->suspicion = (enum suspicion)suspicion;
    field_text(&fields, "where", &candidate->where);
    field_text(&fields, "group", &candidate->group);
    field_int64(&fields, "entered", &candidate->entered, -1, MAX_WIDE_NUMBER);
    field_int64(&fields, "completed", &candidate->completed, -MAX_WIDE_NUMBER, MAX_WIDE_NUMBER);
}

static void node_failure_fields(struct fields fields, struct node_failure *node)
{
    struct evidence *evidence = &node->evidence;
    int priority = (int)evidence->priority;
    field_int(&fields, "priority", &priority, CAUSE_NONE, CAUSE_OWN_ERROR);
    evidence->priority = (enum cause_priority)priority;
    field_int64(&fields, "began_after", &evidence->began_after, -MAX_WIDE_NUMBER, 0);
    field_int64(&fields, "began_by", &evidence->began_by, -MAX_WIDE_NUMBER, 0);
    field_bool(&fields, "is_silent", &evidence->is_silent);
    field_bool(&fields, "is_proven_victim", &evidence->is_proven_victim);
    failure_fields(field_object(&fields, "failure"), &node->failure);
    cause_fields(field_object(&fields, "early_exit"), &node->early_exit);

    node->candidate_count =
        field_list(&fields, "candidates", node->candidate_count, MAX_CANDIDATES_PER_NODE);
    if (!fields.writing)
        node->candidates =
            arena_alloc(fields.arena, (size_t)node->candidate_count, sizeof *node->candidates);
    for (int i = 0; i < node->candidate_count; i++)
        candidate_fields(field_item(&fields, "candidates", (size_t)i), &node->candidates[i]);
}

json_t *failure_to_json(const struct failure *failure)
{
    struct fields fields = fields_write_json();
    struct failure copy = *failure;
    failure_fields(fields, &copy);
    return fields.object;
}

void failure_from_json(struct arena *arena, const json_t *json, struct failure *failure)
{
    struct error ignored;
    *failure = (struct failure){0};
    failure_fields(fields_read_json((json_t *)json, "failure", arena, &ignored), failure);
}

json_t *node_failure_to_json(const struct node_failure *node)
{
    struct fields fields = fields_write_json();
    struct node_failure copy = *node;
    node_failure_fields(fields, &copy);
    return fields.object;
}

void node_failure_from_json(struct arena *arena, const json_t *json, struct node_failure *node)
{
    struct error ignored;
    *node = (struct node_failure){0};
    node_failure_fields(fields_read_json((json_t *)json, "failure", arena, &ignored), node);
}

/* The copies go through JSON, so that there is no second list of the fields to keep up to date. */

const struct failure *failure_copy(struct arena *arena, const struct failure *failure)
{
    struct failure *copy = arena_alloc(arena, 1, sizeof *copy);
    json_t *json = failure_to_json(failure);
    failure_from_json(arena, json, copy);
    json_decref(json);
    return copy;
}

struct node_failure node_failure_copy(struct arena *arena, const struct node_failure *node)
{
    struct node_failure copy;
    json_t *json = node_failure_to_json(node);
    node_failure_from_json(arena, json, &copy);
    json_decref(json);
    return copy;
}
