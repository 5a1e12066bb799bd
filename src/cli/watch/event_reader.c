#include "cli/watch/event_reader.h"

#include "base/array.h"
#include "base/text.h"
#include "observe/events.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <stdlib.h>

enum {
    READ_BYTES = 4 << 20
};

/* How far one launcher's events have been read. */
struct event_cursor {
    const char *name;
    struct launcher_record *record;
    int64_t offset;
};

/* Adds it if need be. */
static struct event_cursor *find_cursor(struct event_reader *reader, struct event_cursors *cursors,
                                        const char *name)
{
    for (int i = 0; i < cursors->count; i++)
        if (text_equal(cursors->items[i].name, name))
            return &cursors->items[i];
    struct event_cursor *cursor = ARRAY_ADD(&reader->arena, cursors->items, cursors->count);
    cursor->name = arena_strdup(&reader->arena, name);
    cursor->record = launcher_record_new();
    return cursor;
}

static bool check_size(int64_t offset, struct error *error)
{
    if (offset > MAX_EVENT_FILE_BYTES)
        return fail_invalid(error,
                            "a launcher has more than the %d MiB of events that Longboat reads",
                            MAX_EVENT_FILE_BYTES >> 20);
    return true;
}

static bool read_answer(struct event_reader *reader, const json_t *answer, bool *has_more,
                        struct error *error)
{
    struct event_cursor *cursor =
        find_cursor(reader, &reader->queried, json_get_text(answer, "name"));
    json_int_t offset = json_integer_value(json_object_get(answer, "offset"));
    cursor->record->is_running = true;
    if (offset <= cursor->offset)
        return true;
    if (!check_size(offset, error))
        return false;
    cursor->offset = offset;
    *has_more |= json_is_true(json_object_get(answer, "more"));
    return launcher_record_feed(cursor->record, json_get_text(answer, "text"),
                                json_string_length(json_object_get(answer, "text")),
                                "a node's events", error);
}

/* A query that gets no reply sets `error`, but is no failure: there are the files. */
static bool query_launchers(struct event_reader *reader, struct job *job, struct error *error)
{
    bool ok = true;
    for (bool has_more = true; has_more && ok;) {
        json_t *offsets = json_object();
        for (int i = 0; i < reader->queried.count; i++)
            json_object_set_new(offsets, reader->queried.items[i].name,
                                json_integer(reader->queried.items[i].offset));
        json_t *params = json_pack("{so}", "offsets", offsets);
        json_t *reply = job_query(job, QUERY_EVENTS, params, error);
        const json_t *answers = json_object_get(reply, "answers");
        has_more = false;
        for (size_t i = 0; ok && i < json_array_size(answers); i++)
            ok = read_answer(reader, json_array_get(answers, i), &has_more, error);
        json_decref(params);
        json_decref(reply);
    }
    return ok;
}

/* `bytes` has room for READ_BYTES. */
static bool read_file(struct event_cursor *cursor, const struct job *job, const char *path,
                      char *bytes, struct error *error)
{
    for (;;) {
        if (!check_size(cursor->offset, error))
            return false;
        ssize_t length = timed_read(path, bytes, READ_BYTES, cursor->offset, NULL);
        /* A running job can be shown without a launcher's past. A finished one is only its files.
         */
        if (length < 0 && errno == ETIMEDOUT && !job_is_alive(job)) {
            if (!timed_await_blocked())
                return fail(error, ERROR_TIMED_OUT, "cannot read %s: its file system hangs", path);
            continue;
        }
        if (length <= 0)
            break;
        cursor->offset += length;
        if (!launcher_record_feed(cursor->record, bytes, (size_t)length, path, error))
            return false;
    }
    /* On a full disk the launcher takes half a line back, so that is read again next time. */
    cursor->offset -= (int64_t)launcher_record_drop_partial_line(cursor->record);
    return true;
}

static bool read_files(struct event_reader *reader, const struct job *job, struct error *error)
{
    char *bytes = xrealloc(NULL, READ_BYTES);
    bool ok = true;
    for (int i = 0; ok && i < job->launchers.count; i++) {
        const struct launcher *launcher = job->launchers.items[i];
        struct launcher_record *queried =
            find_cursor(reader, &reader->queried, launcher->name)->record;
        struct event_cursor *file = find_cursor(reader, &reader->files, launcher->name);
        if (queried->is_running && launcher_record_has_job(queried)) {
            launcher_record_free(file->record);
            file->record = launcher_record_new();
            file->offset = 0;
            continue;
        }
        ok = read_file(file, job, launcher->events, bytes, error);
        queried->is_running = file->record->is_running = launcher_is_alive(launcher);
    }
    free(bytes);
    return ok;
}

const struct job_history *event_reader_update(struct event_reader *reader, struct job *job,
                                              struct error *error)
{
    struct arena *arena = &reader->history_arena;
    arena_free(arena);
    for (int i = 0; i < reader->queried.count; i++)
        reader->queried.items[i].record->is_running = false;
    error->kind = ERROR_NONE;
    if (job->is_running && !reader->files_only && !query_launchers(reader, job, error))
        return NULL;
    if (!read_files(reader, job, error))
        return NULL;

    /* Of a launcher's two records the history takes the longer, and else the later in this list. */
    struct launcher_record **records = NULL;
    int count = 0;
    for (int i = 0; i < reader->queried.count; i++)
        *ARRAY_ADD(arena, records, count) = reader->queried.items[i].record;
    for (int i = 0; i < reader->files.count; i++)
        *ARRAY_ADD(arena, records, count) = reader->files.items[i].record;
    const struct job_history *history = history_build(arena, records, count, clock_wall());
    bool query_failed = job->address.token && error->kind && error->kind != ERROR_NOT_FOUND;
    if (!history && !query_failed)
        error_set(error, ERROR_INVALID, "no events of the job %s can be read", job->name);
    return history;
}

void event_reader_free(struct event_reader *reader)
{
    for (int i = 0; i < reader->queried.count; i++)
        launcher_record_free(reader->queried.items[i].record);
    for (int i = 0; i < reader->files.count; i++)
        launcher_record_free(reader->files.items[i].record);
    arena_free(&reader->arena);
    arena_free(&reader->history_arena);
    *reader = (struct event_reader){0};
}
