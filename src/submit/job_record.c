#include "submit/job_record.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "job/dirs.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum {
    JOB_RECORD_VERSION = 1,
    MAX_RECEIPT = 16 << 20,
    MAX_ID = 40,
    MAX_KEPT = 200,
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
    return all && length > 0 && length <= MAX_ID && !id[length]
               ? arena_printf(arena, "%s/%s", all, id)
               : NULL;
}

static const char *file_in(struct arena *arena, const char *dir)
{
    return arena_printf(arena, "%s/receipt.json", dir);
}

bool job_record_exists(struct arena *arena, const char *id)
{
    const char *dir = dir_of(arena, id);
    return dir && access(file_in(arena, dir), F_OK) == 0;
}

bool job_record_parse(struct arena *arena, const char *text, struct job_record *job_record,
                      struct error *error)
{
    json_t *json = json_loads(text, 0, NULL), *place = json_object_get(json, "place");
    int version = json_get_int(json, "version");
    bool is_whole = version == JOB_RECORD_VERSION && json_is_object(place);
    *job_record = (struct job_record){
        .arena = arena,
        .id = arena_strdup(arena, json_get_text(json, "id")),
        .back_end = arena_strdup(arena, json_get_text(json, "back_end")),
        .script = arena_strdup(arena, json_get_text(json, "script")),
        .submitted = json_number_value(json_object_get(json, "submitted")),
        .place = is_whole ? json_incref(place) : NULL,
        .has_ended = json_is_integer(json_object_get(json, "status")),
        .status = json_get_int(json, "status"),
        .is_presumed = json_is_true(json_object_get(json, "presumed")),
    };
    json_decref(json);
    if (version > JOB_RECORD_VERSION)
        return fail_invalid(error, "it is of version %d, and needs a newer Longboat", version);
    return is_whole || fail_invalid(error, "it is damaged");
}

bool job_record_load(struct arena *arena, const char *id, struct job_record *job_record,
                     struct error *error)
{
    const char *dir = dir_of(arena, id);
    const char *text = dir ? file_read(arena, file_in(arena, dir), MAX_RECEIPT) : NULL;
    *job_record = (struct job_record){0};
    if (!text)
        return fail_invalid(error, "cannot read the receipt of job %s: %s", id, strerror(errno));
    if (!job_record_parse(arena, text, job_record, error))
        return fail_invalid(error, "cannot read %s: %s", file_in(arena, dir),
                            arena_strdup(arena, error->message));
    job_record->id = id;
    job_record->dir = dir;
    return true;
}

static int by_age(const void *left, const void *right)
{
    double a = ((const struct job_record *)left)->submitted;
    double b = ((const struct job_record *)right)->submitted;
    return (a > b) - (a < b);
}

struct job_records job_records_load(struct arena *arena, struct strlist ids)
{
    struct job_records found = {arena_alloc(arena, (size_t)ids.count + 1, sizeof *found.items), 0};
    for (int i = 0; i < ids.count; i++)
        found.count +=
            job_record_load(arena, ids.items[i], &found.items[found.count], &(struct error){0});
    qsort(found.items, (size_t)found.count, sizeof *found.items, by_age);
    return found;
}

void job_records_free(struct job_records *job_records)
{
    for (int i = 0; i < job_records->count; i++)
        job_record_free(&job_records->items[i]);
}

/* A job that may still run keeps its receipt, which is the only way to stop it. */
static void prune(struct arena *arena, const char *all)
{
    struct strlist ids = dir_list(arena, all);
    if (ids.count <= MAX_KEPT)
        return;
    struct job_records job_records = job_records_load(arena, ids);
    for (int i = 0; i < job_records.count - MAX_KEPT; i++)
        if (job_records.items[i].has_ended)
            job_record_discard(&job_records.items[i]);
    job_records_free(&job_records);
}

bool job_record_open(struct arena *arena, const char *id, struct job_record *job_record,
                     struct error *error)
{
    const char *all = job_records_dir(arena), *dir = dir_of(arena, id);
    *job_record = (struct job_record){.arena = arena, .id = id, .submitted = clock_wall()};
    if (!all || !dir)
        return fail_invalid(error, "a submitted job needs a directory for its receipt; set HOME or "
                                   "XDG_STATE_HOME");
    if (!dir_make(all, 0700) || mkdir(dir, 0700) < 0)
        return fail(error, ERROR_FAILED,
                    "cannot make %s: %s; XDG_STATE_HOME can name another place", dir,
                    strerror(errno));
    prune(arena, all);
    job_record->dir = dir;
    job_record->place = json_object();
    return true;
}

bool job_record_save(const struct job_record *job_record, struct error *error)
{
    struct arena *arena = job_record->arena;
    const char *path = file_in(arena, job_record->dir);
    const char *draft = arena_printf(arena, "%s.%d", path, (int)getpid());
    const char *text = json_finish(
        json_pack("{si ss ss so sf sO so so*}", "version", JOB_RECORD_VERSION, "id", job_record->id,
                  "back_end", job_record->back_end, "script", json_text(job_record->script),
                  "submitted", job_record->submitted, "place", job_record->place, "status",
                  job_record->has_ended ? json_integer(job_record->status) : json_null(),
                  "presumed", job_record->is_presumed ? json_true() : NULL),
        arena);
    if (file_write(draft, arena_printf(arena, "%s\n", text), true, 0600) &&
        rename(draft, path) == 0)
        return true;
    error_set(error, ERROR_FAILED, "cannot write %s: %s", path, strerror(errno));
    unlink(draft);
    return false;
}

static void amend(struct job_record *job_record, bool has_ended, int status, bool is_presumed)
{
    struct error error;
    job_record->has_ended = has_ended;
    job_record->status = status;
    job_record->is_presumed = is_presumed;
    if (!job_record_save(job_record, &error))
        log_warning("%s", error.message);
}

void job_record_note_end(struct job_record *job_record, int status)
{
    amend(job_record, true, status, false);
}

void job_record_note_sighting(struct job_record *job_record, bool has_ended, int status)
{
    bool is_presumed = has_ended && status == STATUS_INTERNAL;
    if (job_record->has_ended ? job_record->is_presumed && !is_presumed : has_ended)
        amend(job_record, has_ended, status, is_presumed);
}

void job_record_discard(const struct job_record *job_record)
{
    dir_remove(job_record->dir);
}

void job_record_free(struct job_record *job_record)
{
    json_decref(job_record->place);
    job_record->place = NULL;
}
