#include "cli/watch/event_reader.h"

#include "base/array.h"
#include "base/text.h"
#include "observe/events.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <stdlib.h>

enum {
    READ_BYTES = MAX_EVENT_LINE_BYTES + 1
};

struct event_cursor {
    struct launcher_record *record;
    int64_t offset;
};

struct event_source {
    const char *name;
    /* Apart, since a launcher answers from a copy whose offsets are not its file's. */
    struct event_cursor queried, file;
    bool needs_file;
};

/* Adds it if need be. */
static struct event_source *find_source(struct job *job, const char *name)
{
    for (int i = 0; i < job->source_count; i++)
        if (text_equal(job->sources[i].name, name))
            return &job->sources[i];
    struct event_source *source = ARRAY_ADD(job->arena, job->sources, job->source_count);
    source->name = arena_strdup(job->arena, name);
    source->queried.record = launcher_record_new(job->arena);
    source->file.record = launcher_record_new(job->arena);
    return source;
}

static bool check_size(int64_t offset, struct error *error)
{
    if (offset > MAX_EVENT_FILE_BYTES)
        return fail_invalid(error,
                            "a launcher has more than the %d MiB of events that Longboat reads",
                            MAX_EVENT_FILE_BYTES >> 20);
    return true;
}

static bool read_answer(struct job *job, const json_t *answer, bool *has_more, struct error *error)
{
    struct event_cursor *cursor = &find_source(job, json_get_text(answer, "name"))->queried;
    json_int_t offset = json_integer_value(json_object_get(answer, "offset"));
    cursor->record->is_running = true;
    if (offset <= cursor->offset)
        return true;
    if (!check_size(offset, error))
        return false;
    cursor->offset = offset;
    *has_more |= json_is_true(json_object_get(answer, "more"));
    return launcher_record_parse(cursor->record, json_get_text(answer, "text"),
                                 json_string_length(json_object_get(answer, "text")),
                                 "a node's events", error) >= 0;
}

/* A query that gets no reply sets `error`, but is no failure: there are the files. */
static bool query_launchers(struct job *job, struct error *error)
{
    bool ok = true;
    for (bool has_more = true; has_more && ok;) {
        json_t *offsets = json_object();
        for (int i = 0; i < job->source_count; i++)
            json_object_set_new(offsets, job->sources[i].name,
                                json_integer(job->sources[i].queried.offset));
        json_t *params = json_pack("{so}", "offsets", offsets);
        json_t *reply = job_query(job, QUERY_EVENTS, params, error);
        const json_t *answers = json_object_get(reply, "answers");
        has_more = false;
        for (size_t i = 0; ok && i < json_array_size(answers); i++)
            ok = read_answer(job, json_array_get(answers, i), &has_more, error);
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
        /* A running job can be shown without a launcher's past; an ended one has only files. */
        if (length < 0 && errno == ETIMEDOUT && !job_is_alive(job)) {
            if (!timed_await_blocked())
                return fail(error, ERROR_TIMED_OUT, "cannot read %s: its file system hangs", path);
            continue;
        }
        if (length <= 0)
            return true;
        /* On a full disk the launcher takes half a line back, so that is read again next time. */
        length = launcher_record_parse(cursor->record, bytes, (size_t)length, path, error);
        if (length <= 0)
            return length == 0;
        cursor->offset += length;
    }
}

static bool read_files(struct job *job, struct error *error)
{
    char *bytes = xrealloc(NULL, READ_BYTES);
    bool ok = true;
    for (int i = 0; ok && i < job->launchers.count; i++) {
        const struct launcher *launcher = job->launchers.items[i];
        struct event_source *source = find_source(job, launcher->record->name);
        struct launcher_record *queried = source->queried.record;
        source->needs_file = !queried->is_running || !launcher_record_has_job(queried);
        if (!source->needs_file)
            continue;
        ok = read_file(&source->file, job, launcher->events, bytes, error);
        queried->is_running = source->file.record->is_running = launcher_is_alive(launcher);
    }
    free(bytes);
    return ok;
}

const struct job_history *job_read_history(struct job *job, bool files_only, struct arena *arena,
                                           struct error *error)
{
    for (int i = 0; i < job->source_count; i++)
        job->sources[i].queried.record->is_running = false;
    error->kind = ERROR_NONE;
    if (job->is_running && !files_only && !query_launchers(job, error))
        return NULL;
    if (!read_files(job, error))
        return NULL;

    /* Of a launcher's two records the history takes the longer, and else the later in this list. */
    struct launcher_record **records = NULL;
    int count = 0;
    for (int i = 0; i < job->source_count; i++) {
        *ARRAY_ADD(arena, records, count) = job->sources[i].queried.record;
        if (job->sources[i].needs_file)
            *ARRAY_ADD(arena, records, count) = job->sources[i].file.record;
    }
    const struct job_history *history = history_build(arena, records, count, clock_wall());
    bool query_failed = job->address.token && error->kind && error->kind != ERROR_NOT_FOUND;
    if (!history && !query_failed)
        error_set(error, ERROR_INVALID, "no events of the job %s can be read", job->name);
    return history;
}
