#include "observe/server_report.h"

#include <math.h>

enum {
    /* A server that is in use reports each second, unless it is stopped or dead. */
    MAX_RATE_AGE = 5000
};

static void read_state(struct server_report *report, json_t *json)
{
    struct error ignored;
    arena_free(&report->arena);
    *report = (struct server_report){
        .has_state = true, .stats = report->stats, .stats_at = report->stats_at};
    struct fields state = fields_read_json(json, "state", &report->arena, &ignored);
    field_bool(&state, "restarts_alone", &report->restarts_alone);
    field_bool(&state, "has_updates", &report->has_updates);
    field_bool(&state, "saves_on_stop", &report->saves_on_stop);
    field_bool(&state, "owes_last_save", &report->owes_last_save);
    field_bool(&state, "restart_needs_last_save", &report->restart_needs_last_save);
    field_bool(&state, "is_closed", &report->is_closed);
    field_text(&state, "checkpoint", &report->checkpoint);
    field_text(&state, "save_error", &report->save_error);
    field_text(&state, "resume_file", &report->resume_file);
    field_double(&state, "since", &report->since);
    field_double(&state, "saved_at", &report->saved_at);
    field_int(&state, "failed_saves", &report->failed_saves, 0, INT_MAX);
}

void server_report_update(struct server_report *report, const json_t *message, millis now)
{
    json_t *state = json_object_get(message, "state");
    json_t *stats = json_object_get(message, "stats");
    if (json_is_object(state))
        read_state(report, state);
    if (!json_is_object(stats))
        return;
    struct arena scratch = {0};
    struct error ignored;
    struct fields fields = fields_read_json(stats, "statistics", &scratch, &ignored);
    server_status_fields(&fields, &report->stats);
    report->stats.save_error = NULL;
    report->stats_at = now;
    arena_free(&scratch);
}

void server_report_free(struct server_report *report)
{
    arena_free(&report->arena);
    *report = (struct server_report){0};
}

struct server_status *server_report_status(const struct server_report *report, struct arena *arena,
                                           millis now)
{
    if (!report->stats_at)
        return NULL;
    struct server_status *server = arena_alloc(arena, 1, sizeof *server);
    *server = report->stats;
    if (now - report->stats_at > MAX_RATE_AGE)
        server->pulled_keys_per_second = server->pushed_keys_per_second = 0;
    server->last_save_age = report->saved_at > 0 ? fmax(clock_wall() - report->saved_at, 0) : NAN;
    server->failed_saves = report->failed_saves;
    server->save_error = report->save_error;
    return server;
}

bool server_report_restart_drops_updates(const struct server_report *report)
{
    return report->has_updates && (report->save_error || !report->saves_on_stop);
}
