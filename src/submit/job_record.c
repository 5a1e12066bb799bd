#include "submit/job_record.h"

#include "base/array.h"
#include "base/clock.h"
#include "base/fields.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/dirs.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    JOB_RECORD_VERSION = 1,
    MAX_RECORD_BYTES = 16 << 20,
    MAX_ID_LENGTH = 40,
    MAX_RECORDS = 200,
};

const char *job_records_dir(struct arena *arena)
{
    const char *state = dirs_state(arena);
    return state ? arena_printf(arena, "%s/submitted", state) : NULL;
}

/* NULL for a word that can be no id, and so must not become part of a path. */
static const char *dir_of(struct arena *arena, const char *id)
{
    const char *all = job_records_dir(arena);
    size_t length = strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789-");
    return all && length > 0 && length <= MAX_ID_LENGTH && !id[length]
               ? arena_printf(arena, "%s/%s", all, id)
               : NULL;
}

static const char *record_path(struct arena *arena, const char *dir)
{
    return arena_printf(arena, "%s/receipt.json", dir);
}

bool job_record_exists(struct arena *arena, const char *id)
{
    const char *dir = dir_of(arena, id);
    return dir && access(record_path(arena, dir), F_OK) == 0;
}

bool job_record_parse(struct arena *arena, const char *text, struct job_record *record,
                      struct error *error)
{
    json_t *json = json_loads(text, 0, NULL);
    struct fields fields = fields_read_json(json, "the record", arena, error);
    int version = 0;
    *record = (struct job_record){.arena = arena, .id = "", .back_end = "", .script = ""};
    field_int(&fields, "version", &version, 0, INT_MAX);
    field_text(&fields, "id", &record->id);
    field_text(&fields, "back_end", &record->back_end);
    field_text(&fields, "script", &record->script);
    field_text(&fields, "job_name", &record->job_name);
    field_double(&fields, "submitted", &record->submitted);
    field_int(&fields, "status", &record->status, 0, INT_MAX);
    field_bool(&fields, "presumed", &record->is_presumed);
    record->has_ended = field_has(&fields, "status");
    json_t *location = field_json(&fields, "place");
    if (fields_ok(&fields) && version == JOB_RECORD_VERSION && json_is_object(location))
        record->location = json_incref(location);
    json_decref(json);
    if (version > JOB_RECORD_VERSION)
        return fail_invalid(error, "it is of version %d, and needs a newer Longboat", version);
    if (!record->location)
        return fail_invalid(error, "it is damaged");
    return true;
}

bool job_record_load(struct arena *arena, const char *id, struct job_record *record,
                     struct error *error)
{
    const char *dir = dir_of(arena, id);
    const char *text = dir ? file_read(arena, record_path(arena, dir), MAX_RECORD_BYTES) : NULL;
    *record = (struct job_record){0};
    if (!text)
        return fail_invalid(error, "cannot read the record of job %s: %s", id, strerror(errno));
    if (!job_record_parse(arena, text, record, error))
        return fail_invalid(error, "cannot read %s: %s", record_path(arena, dir),
                            arena_strdup(arena, error->message));
    record->id = id;
    record->dir = dir;
    return true;
}

static int compare_ages(const void *left, const void *right)
{
    return COMPARE(((const struct job_record *)left)->submitted,
                   ((const struct job_record *)right)->submitted);
}

struct job_records job_records_load(struct arena *arena, struct strlist ids)
{
    struct job_records found = {arena_alloc(arena, (size_t)ids.count + 1, sizeof *found.items), 0};
    for (int i = 0; i < ids.count; i++)
        found.count +=
            job_record_load(arena, ids.items[i], &found.items[found.count], &(struct error){0});
    qsort(found.items, (size_t)found.count, sizeof *found.items, compare_ages);
    return found;
}

void job_records_free(struct job_records *records)
{
    for (int i = 0; i < records->count; i++)
        job_record_free(&records->items[i]);
}

/* A job that may still run keeps its record, which is the only way to stop it. */
static void prune(struct arena *arena, const char *all)
{
    struct strlist ids = dir_list(arena, all);
    if (ids.count <= MAX_RECORDS)
        return;
    struct job_records records = job_records_load(arena, ids);
    for (int i = 0; i < records.count - MAX_RECORDS; i++)
        if (records.items[i].has_ended)
            job_record_discard(&records.items[i]);
    job_records_free(&records);
}

bool job_record_create(struct arena *arena, const char *id, struct job_record *record,
                       struct error *error)
{
    const char *all = job_records_dir(arena), *dir = dir_of(arena, id);
    *record = (struct job_record){.arena = arena, .id = id, .submitted = clock_wall()};
    if (!all || !dir)
        return fail_invalid(
            error, "a submitted job needs a directory for its record; set HOME or XDG_STATE_HOME");
    if (!dir_make(all, 0700) || mkdir(dir, 0700) < 0)
        return fail(error, ERROR_FAILED,
                    "cannot make %s: %s; XDG_STATE_HOME can name another place", dir,
                    strerror(errno));
    prune(arena, all);
    record->dir = dir;
    return true;
}

bool job_record_save(const struct job_record *record, struct error *error)
{
    struct arena *arena = record->arena;
    const char *path = record_path(arena, record->dir);
    json_t *json =
        json_pack("{si ss ss so sf sO so so* so*}", "version", JOB_RECORD_VERSION, "id", record->id,
                  "back_end", record->back_end, "script", json_text(record->script), "submitted",
                  record->submitted, "place", record->location, "status",
                  record->has_ended ? json_integer(record->status) : json_null(), "presumed",
                  record->is_presumed ? json_true() : NULL, "job_name",
                  record->job_name ? json_text(record->job_name) : NULL);
    const char *text = arena_printf(arena, "%s\n", json_finish(json, arena));
    if (!file_replace(path, text, strlen(text), 0600, FILE_UNSYNCED))
        return fail(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
    return true;
}

static void save_status(struct job_record *record, bool has_ended, int status, bool is_presumed)
{
    struct error error;
    record->has_ended = has_ended;
    record->status = status;
    record->is_presumed = is_presumed;
    if (!job_record_save(record, &error))
        log_warning("%s", error.message);
}

void job_record_set_status(struct job_record *record, int status)
{
    save_status(record, true, status, false);
}

void job_record_update(struct job_record *record, bool has_ended, int status)
{
    bool is_presumed = has_ended && status == STATUS_INTERNAL;
    if (record->has_ended ? record->is_presumed && !is_presumed : has_ended)
        save_status(record, has_ended, status, is_presumed);
}

void job_record_discard(const struct job_record *record)
{
    dir_remove(record->dir);
}

void job_record_free(struct job_record *record)
{
    json_decref(record->location);
    record->location = NULL;
}
