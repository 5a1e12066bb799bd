#include "ps/wire/control_message.h"

#include "ps/config/settings.h"
#include "ps/wire/data_conn.h"

#include <limits.h>
#include <stdio.h>

static void error_fields(struct fields *fields, struct error *error)
{
    const char *message = error->kind ? error->message : NULL;
    int kind = (int)error->kind;
    field_int(fields, "status", &kind, 0, ERROR_KIND_COUNT - 1);
    error->kind = (enum error_kind)kind;
    field_text(fields, "message", &message);
    if (!fields->writing)
        snprintf(error->message, sizeof error->message, "%s", message ? message : "");
}

static void barrier_request_fields(struct fields *fields, struct barrier_request *request)
{
    static const char *const barriers[] = {"workers", "all", "step", "trained", "end", "none"};
    field_require(fields, "identity");
    field_hex64(fields, "identity", &request->identity);
    field_bool(fields, "is_server", &request->is_server);
    field_int(fields, "workers", &request->workers, 0, MAX_TRAINERS);
    field_int(fields, "index", &request->index, 0, MAX_TRAINERS - 1);
    field_int(fields, "job", &request->job, 0, INT_MAX);
    field_int(fields, "step", &request->step, 0, INT_MAX);
    field_int(fields, "passed_workers", &request->passed[BARRIER_WORKERS], 0, INT_MAX - 1);
    field_int(fields, "passed_all", &request->passed[BARRIER_ALL], 0, INT_MAX - 1);
    request->at = (enum barrier_kind)field_choice(fields, "at", (int)request->at, barriers,
                                                  COUNT_OF(barriers));
    field_uint64(fields, "sequence", &request->sequence, INT64_MAX);
    field_bool(fields, "is_leaving", &request->is_leaving);
    field_bool(fields, "is_standalone", &request->is_standalone);
    field_bool(fields, "wants_missing", &request->wants_missing);
    field_bool(fields, "is_unfinished", &request->is_unfinished);
    field_bool(fields, "is_sync", &request->is_sync);
    field_bool(fields, "has_closed", &request->has_closed);
    field_hex64(fields, "pid_namespace", &request->pid_namespace);
    field_int(fields, "pid", &request->pid, 0, INT_MAX);
    error_fields(fields, &request->failure);
    const char *call = request->call;
    field_text(fields, "call", &call);
    if (call != request->call)
        snprintf(request->call, sizeof request->call, "%s", call);
}

static void absent_field(struct fields *fields, struct barrier_reply *reply)
{
    int count = field_list(fields, "absent", reply->absent_count, MAX_TRAINERS);
    json_t *list = json_object_get(fields->object, "absent");
    for (int i = 0; fields->writing && i < count; i++)
        json_array_append_new(list, json_integer(reply->absent[i]));
    if (fields->writing)
        return;
    uint32_t *absent = arena_alloc(fields->arena, (size_t)count, sizeof *absent);
    for (int i = 0; i < count; i++)
        absent[i] = (uint32_t)json_integer_value(json_array_get(list, (size_t)i));
    reply->absent = absent;
    reply->absent_count = count;
}

static void barrier_reply_fields(struct fields *fields, struct barrier_reply *reply)
{
    field_uint64(fields, "sequence", &reply->sequence, INT64_MAX);
    field_bool(fields, "is_open", &reply->is_open);
    reply->missing = reply->missing ? reply->missing : "";
    field_text(fields, "missing", &reply->missing);
    field_int(fields, "leader", &reply->leader, -1, MAX_TRAINERS);
    field_int(fields, "job", &reply->job, 0, INT_MAX);
    field_int(fields, "step", &reply->step, 0, INT_MAX);
    field_int(fields, "participants", &reply->participants, 0, MAX_TRAINERS);
    field_bool(fields, "is_unfinished", &reply->is_unfinished);
    absent_field(fields, reply);
    error_fields(fields, &reply->failure);
}

static void admin_request_fields(struct fields *fields, struct admin_request *request)
{
    static const char *const kinds[] = {"save", "load", "shrink", "clear", "describe"};
    static const char *const causes[] = {"script", "interval", "stop", "finish"};
    int mode = (int)request->mode;
    field_require(fields, "admin");
    request->kind =
        (enum admin_kind)field_choice(fields, "admin", (int)request->kind, kinds, COUNT_OF(kinds));
    field_bool(fields, "is_prepare", &request->is_prepare);
    field_text(fields, "path", &request->path);
    field_int(fields, "table", &request->table, ALL_TABLES, INT_MAX);
    field_int(fields, "mode", &mode, SAVE_CHECKPOINT, SAVE_END_OF_DAY);
    request->mode = (enum save_mode)mode;
    field_bool(fields, "is_incremental", &request->is_incremental);
    field_bool(fields, "is_export", &request->is_export);
    field_bool(fields, "merges", &request->merges);
    field_text(fields, "metadata", &request->metadata);
    request->cause = (enum save_cause)field_choice(fields, "cause", (int)request->cause, causes,
                                                   COUNT_OF(causes));
    field_int(fields, "requester", &request->requester, 0, MAX_SERVERS - 1);
    field_hex64(fields, "close_id", &request->close_id);
    field_bool(fields, "closes_all", &request->closes_all);
    field_bool(fields, "is_confirmed", &request->is_confirmed);
    field_bool(fields, "is_solo", &request->is_solo);
    field_int(fields, "keep", &request->keep, 0, MAX_KEPT_SAVES);
    field_text(fields, "dir", &request->dir);
    field_hex64(fields, "checksum", &request->checksum);
}

static void resume_report_fields(struct fields *fields, struct resume_report *report)
{
    field_require(fields, "state");
    field_text(fields, "state", &report->state);
    field_uint64(fields, "serial", &report->serial, INT64_MAX / 2);
    field_text(fields, "path", &report->path);
    field_text(fields, "metadata", &report->metadata);
    field_bool(fields, "has_updates", &report->has_updates);
    field_bool(fields, "is_standalone", &report->is_standalone);
    field_double(fields, "time", &report->time);
}

/* Defines NAME_to_json() and NAME_from_json() from NAME_fields(). */
#define DEFINE_JSON_FORM(name)                                                        \
    json_t *name##_to_json(struct name message)                                       \
    {                                                                                 \
        struct fields fields = fields_write_json();                                   \
        name##_fields(&fields, &message);                                             \
        return fields.object;                                                         \
    }                                                                                 \
    bool name##_from_json(json_t *json, struct name *message, struct arena *arena)    \
    {                                                                                 \
        struct fields fields = fields_read_json(json, "", arena, &(struct error){0}); \
        *message = (struct name){0};                                                  \
        name##_fields(&fields, message);                                              \
        return fields_ok(&fields);                                                    \
    }

DEFINE_JSON_FORM(barrier_request)
DEFINE_JSON_FORM(barrier_reply)
DEFINE_JSON_FORM(admin_request)
DEFINE_JSON_FORM(resume_report)

json_t *result_to_json(const struct error *error)
{
    struct fields fields = fields_write_json();
    struct error copy = error ? *error : (struct error){0};
    error_fields(&fields, &copy);
    return fields.object;
}

bool result_from_json(const json_t *json, struct error *error)
{
    int kind = json_get_int(json, "status");
    if (kind == ERROR_NONE)
        return true;
    return fail(error, kind > 0 && kind < ERROR_KIND_COUNT ? (enum error_kind)kind : ERROR_FAILED,
                "%s", json_get_text(json, "message"));
}
