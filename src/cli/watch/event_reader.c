#include "cli/watch/event_reader.h"

#include "observe/history.h"
#include "observe/timed_files.h"

#include <errno.h>
#include <stdlib.h>

static json_t *record_of(struct event_source *source, const char *name)
{
    if (!json_object_get(source->records, name))
        json_object_set_new(source->records, name, history_record_new());
    return json_object_get(source->records, name);
}

static json_int_t offset_of(const struct event_source *source, const char *name)
{
    return json_integer_value(json_object_get(source->offsets, name));
}

static bool refuse_size(struct error *error)
{
    return fail_invalid(error, "a launcher has more than the %d MiB of events that Longboat reads",
                        HISTORY_MAX_FILE_BYTES >> 20);
}

/* A running job can be shown without some launcher's past. A finished one is only its files. */
static bool read_part(const struct job *job, const char *path, char *text, json_int_t offset,
                      size_t *length, struct error *error)
{
    ssize_t result = timed_read(path, text, HISTORY_MAX_LINE_BYTES, offset, NULL);
    while (result < 0 && errno == ETIMEDOUT && !launcher_is_alive(job_primary_launcher(job))) {
        if (!timed_await_blocked())
            return fail(error, ERROR_TIMED_OUT, "cannot read %s: its file system hangs", path);
        result = timed_read(path, text, HISTORY_MAX_LINE_BYTES, offset, NULL);
    }
    *length = result > 0 ? (size_t)result : 0;
    return true;
}

static bool read_file(struct event_source *source, const struct job *job,
                      const struct launcher *launcher, struct error *error)
{
    json_t *record = record_of(source, launcher->name);
    json_int_t offset = offset_of(source, launcher->name);
    char *text = xrealloc(NULL, HISTORY_MAX_LINE_BYTES);
    bool is_read = true;
    for (size_t length = 0, used = 1; is_read && used > 0; offset += (json_int_t)used) {
        used = 0;
        if (offset > HISTORY_MAX_FILE_BYTES)
            is_read = refuse_size(error);
        else
            is_read = read_part(job, launcher->events, text, offset, &length, error);
        if (is_read)
            is_read = history_record_read(record, text, length, &used, launcher->events, error);
        if (used == 0 && length == HISTORY_MAX_LINE_BYTES)
            used = HISTORY_MAX_LINE_BYTES; /* which is no event */
    }
    json_object_set_new(source->offsets, launcher->name, json_integer(offset));
    free(text);
    return is_read;
}

static bool read_answer(struct event_source *source, const json_t *answer, bool *more,
                        struct error *error)
{
    const char *name = json_get_text(answer, "name");
    const json_t *text = json_object_get(answer, "text");
    json_int_t offset = json_integer_value(json_object_get(answer, "offset"));
    json_t *record = record_of(source, name);
    json_object_set_new(record, "running", json_true());
    if (offset <= offset_of(source, name))
        return true;
    if (offset > HISTORY_MAX_FILE_BYTES)
        return refuse_size(error);
    json_object_set_new(source->offsets, name, json_integer(offset));
    *more |= json_is_true(json_object_get(answer, "more"));
    return history_record_read(record, json_get_text(answer, "text"), json_string_length(text),
                               NULL, "a node's events", error);
}

static bool ask_nodes(struct event_source *source, struct job *job, struct error *error)
{
    bool is_read = true;
    for (bool more = job->is_running; more && is_read;) {
        json_t *question = json_pack("{sO}", "offsets", source->offsets);
        json_t *reply = job_query(job, QUERY_EVENTS, question, error);
        const json_t *answers = json_object_get(reply, "answers");
        more = false;
        for (size_t i = 0; is_read && i < json_array_size(answers); i++)
            is_read = read_answer(source, json_array_get(answers, i), &more, error);
        json_decref(question);
        json_decref(reply);
    }
    return is_read;
}

static void set_running(const struct event_source *source, const char *name, bool is_running)
{
    json_object_set_new(json_object_get(source->records, name), "running",
                        json_boolean(is_running));
}

static bool read_files(struct chronicle *chronicle, const struct job *job, struct error *error)
{
    for (int i = 0; i < job->launchers.count; i++) {
        const struct launcher *launcher = job->launchers.items[i];
        const json_t *answered = json_object_get(chronicle->answers.records, launcher->name);
        if (json_is_true(json_object_get(answered, "running")) &&
            history_record_has_job(answered)) {
            json_object_del(chronicle->files.records, launcher->name);
            json_object_del(chronicle->files.offsets, launcher->name);
            continue;
        }
        if (!read_file(&chronicle->files, job, launcher, error))
            return false;
        set_running(&chronicle->files, launcher->name, launcher_is_alive(launcher));
        set_running(&chronicle->answers, launcher->name, launcher_is_alive(launcher));
    }
    return true;
}

json_t *chronicle_update(struct chronicle *chronicle, struct job *job, struct error *error)
{
    if (!chronicle->answers.records)
        *chronicle =
            (struct chronicle){.answers = {.records = json_object(), .offsets = json_object()},
                               .files = {.records = json_object(), .offsets = json_object()}};
    const char *name;
    json_t *record;
    json_object_foreach(chronicle->answers.records, name, record)
        set_running(&chronicle->answers, name, false);
    error->kind = 0;
    if (!ask_nodes(&chronicle->answers, job, error) || !read_files(chronicle, job, error))
        return NULL;
    /* Of a launcher's two records the longer counts, and else the later. */
    json_t *records = json_array();
    json_object_foreach(chronicle->answers.records, name, record)
        json_array_append(records, record);
    json_object_foreach(chronicle->files.records, name, record) json_array_append(records, record);
    json_t *history = history_fold(records, clock_wall());
    json_decref(records);
    if (!history && !(job->coordinator.token && error->kind && error->kind != ERROR_NOT_FOUND))
        error_set(error, ERROR_INVALID, "no events of the job %s can be read", job->name);
    return history;
}

void chronicle_free(struct chronicle *chronicle)
{
    json_decref(chronicle->answers.records);
    json_decref(chronicle->answers.offsets);
    json_decref(chronicle->files.records);
    json_decref(chronicle->files.offsets);
    *chronicle = (struct chronicle){0};
}

json_t *job_history(struct job *job, struct error *error)
{
    struct chronicle chronicle = {0};
    json_t *history = chronicle_update(&chronicle, job, error);
    chronicle_free(&chronicle);
    return history;
}
