#include "ps/wire/control.h"

#include "ps/config/settings.h"
#include "ps/wire/link.h"

#include <limits.h>
#include <stdio.h>

static void news_fields(struct fields *fields, struct error *news)
{
    const char *message = news->kind ? news->message : NULL;
    int kind = (int)news->kind;
    field_int(fields, "status", &kind, 0, ERROR_KIND_COUNT - 1);
    news->kind = (enum error_kind)kind;
    field_text(fields, "message", &message);
    if (!fields->writing)
        snprintf(news->message, sizeof news->message, "%s", message ? message : "");
}

static void standing_fields(struct fields *fields, struct standing *standing)
{
    static const char *const barriers[] = {"workers", "all", "step", "trained", "end", "none"};
    field_bits(fields, "identity", &standing->identity);
    field_flag(fields, "is_server", &standing->is_server);
    field_int(fields, "workers", &standing->workers, 0, MAX_TRAINERS);
    field_int(fields, "index", &standing->index, 0, MAX_TRAINERS - 1);
    field_int(fields, "job", &standing->job, 0, INT_MAX);
    field_int(fields, "step", &standing->step, 0, INT_MAX);
    field_int(fields, "passed_workers", &standing->passed[BARRIER_WORKERS], 0, INT_MAX - 1);
    field_int(fields, "passed_all", &standing->passed[BARRIER_ALL], 0, INT_MAX - 1);
    standing->at =
        (enum barrier)field_choice(fields, "at", (int)standing->at, barriers, COUNT_OF(barriers));
    field_count(fields, "ticket", &standing->ticket, INT64_MAX);
    field_flag(fields, "is_leaving", &standing->is_leaving);
    field_flag(fields, "stands_alone", &standing->stands_alone);
    field_flag(fields, "asks", &standing->asks);
    field_flag(fields, "is_unfinished", &standing->is_unfinished);
    field_flag(fields, "is_sync", &standing->is_sync);
    field_flag(fields, "has_closed", &standing->has_closed);
    field_bits(fields, "pid_space", &standing->pid_space);
    field_int(fields, "pid", &standing->pid, 0, INT_MAX);
    news_fields(fields, &standing->news);
    const char *call = standing->call;
    field_text(fields, "call", &call);
    if (call != standing->call)
        snprintf(standing->call, sizeof standing->call, "%s", call);
}

static void absent_field(struct fields *fields, struct passage *passage)
{
    int count = field_list(fields, "absent", passage->absent_count, MAX_TRAINERS);
    json_t *list = json_object_get(fields->object, "absent");
    for (int i = 0; fields->writing && i < count; i++)
        json_array_append_new(list, json_integer(passage->absent[i]));
    if (fields->writing)
        return;
    uint32_t *absent = arena_alloc(fields->arena, (size_t)count, sizeof *absent);
    for (int i = 0; i < count; i++)
        absent[i] = (uint32_t)json_integer_value(json_array_get(list, (size_t)i));
    passage->absent = absent;
    passage->absent_count = count;
}

static void passage_fields(struct fields *fields, struct passage *passage)
{
    field_count(fields, "ticket", &passage->ticket, INT64_MAX);
    field_flag(fields, "is_open", &passage->is_open);
    field_text(fields, "missing", &passage->missing);
    field_int(fields, "leader", &passage->leader, -1, MAX_TRAINERS);
    field_int(fields, "job", &passage->job, 0, INT_MAX);
    field_int(fields, "step", &passage->step, 0, INT_MAX);
    field_int(fields, "takers", &passage->takers, 0, MAX_TRAINERS);
    field_flag(fields, "is_unfinished", &passage->is_unfinished);
    absent_field(fields, passage);
    news_fields(fields, &passage->news);
}

static void errand_fields(struct fields *fields, struct errand *errand)
{
    static const char *const kinds[] = {"save", "load", "shrink", "clear", "describe"};
    static const char *const causes[] = {"script", "interval", "stop", "finish"};
    int mode = (int)errand->mode;
    errand->kind =
        (enum errand_kind)field_choice(fields, "errand", (int)errand->kind, kinds, COUNT_OF(kinds));
    field_flag(fields, "is_part", &errand->is_part);
    field_text(fields, "path", &errand->path);
    field_int(fields, "table", &errand->table, ALL_TABLES, INT_MAX);
    field_int(fields, "mode", &mode, SAVE_CHECKPOINT, SAVE_END_OF_DAY);
    errand->mode = (enum save_mode)mode;
    field_flag(fields, "is_incremental", &errand->is_incremental);
    field_flag(fields, "is_export", &errand->is_export);
    field_flag(fields, "merges", &errand->merges);
    field_text(fields, "metadata", &errand->metadata);
    errand->cause = (enum save_cause)field_choice(fields, "cause", (int)errand->cause, causes,
                                                  COUNT_OF(causes));
    field_int(fields, "asker", &errand->asker, 0, MAX_SERVERS - 1);
    field_bits(fields, "closing", &errand->closing);
    field_flag(fields, "closes_all", &errand->closes_all);
    field_flag(fields, "is_confirmed", &errand->is_confirmed);
    field_flag(fields, "is_alone", &errand->is_alone);
    field_int(fields, "keep", &errand->keep, 0, MAX_KEPT_SAVES);
    field_text(fields, "folder", &errand->dir);
    field_bits(fields, "checksum", &errand->checksum);
}

static void resume_report_fields(struct fields *fields, struct resume_report *report)
{
    field_text(fields, "state", &report->state);
    field_count(fields, "serial", &report->serial, INT64_MAX / 2);
    field_text(fields, "path", &report->path);
    field_text(fields, "metadata", &report->metadata);
    field_flag(fields, "has_updates", &report->has_updates);
    field_flag(fields, "stands_alone", &report->stands_alone);
    field_double(fields, "time", &report->time);
}

json_t *resume_report_to_json(struct resume_report report)
{
    struct fields fields = fields_to_write();
    resume_report_fields(&fields, &report);
    return fields.object;
}

json_t *standing_to_json(struct standing standing)
{
    struct fields fields = fields_to_write();
    standing_fields(&fields, &standing);
    return fields.object;
}

json_t *passage_to_json(struct passage passage)
{
    struct fields fields = fields_to_write();
    passage_fields(&fields, &passage);
    return fields.object;
}

json_t *errand_to_json(struct errand errand)
{
    struct fields fields = fields_to_write();
    errand_fields(&fields, &errand);
    return fields.object;
}

bool standing_from_json(json_t *json, struct standing *standing, struct arena *arena)
{
    struct fields fields = fields_to_read(json, "", arena, &(struct error){0});
    *standing = (struct standing){0};
    standing_fields(&fields, standing);
    return json_object_get(json, "identity") && fields_are_good(&fields);
}

bool passage_from_json(json_t *json, struct passage *passage, struct arena *arena)
{
    struct fields fields = fields_to_read(json, "", arena, &(struct error){0});
    *passage = (struct passage){.missing = ""};
    passage_fields(&fields, passage);
    return fields_are_good(&fields);
}

bool errand_from_json(json_t *json, struct errand *errand, struct arena *arena)
{
    struct fields fields = fields_to_read(json, "", arena, &(struct error){0});
    *errand = (struct errand){0};
    errand_fields(&fields, errand);
    return json_object_get(json, "errand") && fields_are_good(&fields);
}

bool resume_report_from_json(json_t *json, struct resume_report *report, struct arena *arena)
{
    struct fields fields = fields_to_read(json, "", arena, &(struct error){0});
    *report = (struct resume_report){0};
    resume_report_fields(&fields, report);
    return report->state && fields_are_good(&fields);
}

json_t *result_to_json(const struct error *error)
{
    struct fields fields = fields_to_write();
    struct error news = error ? *error : (struct error){0};
    news_fields(&fields, &news);
    return fields.object;
}

bool result_from_json(const json_t *json, struct error *error)
{
    int status = json_get_int(json, "status");
    return !status ||
           fail(error,
                status > 0 && status < ERROR_KIND_COUNT ? (enum error_kind)status : ERROR_FAILED,
                "%s", json_get_text(json, "message"));
}
