#include "observe/server_report.h"

#include "base/json.h"

enum {
    /* A server that is in use reports each second, unless it is stopped or dead. */
    RATES_LAST = 5000
};

static const char *copy_text(struct arena *arena, const json_t *state, const char *key)
{
    const char *text = json_string_value(json_object_get(state, key));
    return text ? arena_strdup(arena, text) : NULL;
}

static void state_from_json(struct server_report *report, const json_t *state)
{
    arena_free(&report->arena);
    report->has_state = true;
    report->restarts_alone = json_is_true(json_object_get(state, "restarts_alone"));
    report->has_updates = json_is_true(json_object_get(state, "has_updates"));
    report->saves_on_stop = json_is_true(json_object_get(state, "saves_on_stop"));
    report->owes_last_save = json_is_true(json_object_get(state, "owes_last_save"));
    report->restart_needs_last_save =
        json_is_true(json_object_get(state, "restart_needs_last_save"));
    report->is_closed = json_is_true(json_object_get(state, "is_closed"));
    report->checkpoint = copy_text(&report->arena, state, "checkpoint");
    report->since = json_number_value(json_object_get(state, "since"));
    report->saved_at = json_number_value(json_object_get(state, "saved_at"));
    report->failed_saves = json_get_int(state, "failed_saves");
    report->save_error = copy_text(&report->arena, state, "save_error");
    report->resume_file = copy_text(&report->arena, state, "resume_file");
}

void server_report_update(struct server_report *report, const json_t *message, millis now)
{
    const json_t *state = json_object_get(message, "state");
    json_t *stats = json_object_get(message, "figures");
    if (json_is_object(state))
        state_from_json(report, state);
    if (json_is_object(stats)) {
        json_decref(report->figures);
        report->figures = json_incref(stats);
        report->figures_at = now;
    }
}

void server_report_free(struct server_report *report)
{
    arena_free(&report->arena);
    json_decref(report->figures);
    *report = (struct server_report){0};
}

json_t *server_report_describe(const struct server_report *report, millis now)
{
    json_t *server = json_copy(report->figures);
    if (!server)
        return NULL;
    if (now - report->figures_at > RATES_LAST) {
        json_object_set_new(server, "pulled_keys_per_second", json_integer(0));
        json_object_set_new(server, "pushed_keys_per_second", json_integer(0));
    }
    double saved_at = report->saved_at;
    double age = clock_wall() - saved_at;
    const char *save_error = report->save_error;
    bool drops_updates = report->has_updates && (save_error || !report->saves_on_stop);
    json_object_update_new(
        server, json_pack("{so si so sb}", "last_save_age",
                          saved_at > 0 ? json_real(age > 0 ? age : 0) : json_null(), "failed_saves",
                          report->failed_saves, "save_error", json_text(save_error),
                          "restart_drops_updates", drops_updates));
    return server;
}
