/* From the text of events.jsonl to a launcher's record. */
#include "observe/history.h"

#include "base/text.h"
#include "observe/events.h"
#include "observe/history_values.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

json_t *history_record_new(void)
{
    return json_pack("{sb si sn sn sn sn sn s[] s[] s[] s[] s[] s[]}", "running", false,
                     "damaged_lines", 0, "end", "status", "outcome", "error", "set_aside",
                     "attempts", "changes", "server_restarts", "late_ranks", "hang_warnings",
                     "early_starts");
}

bool history_record_has_job(const json_t *record)
{
    return is_set(record, "start");
}

static bool is_blank(const char *line, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (line[i] != ' ' && line[i] != '\t' && line[i] != '\r')
            return false;
    return true;
}

static bool read_line(json_t *record, const char *line, size_t length, const char *source,
                      struct error *error)
{
    size_t mark = strlen(BYTE_ORDER_MARK);
    if (length >= mark && memcmp(line, BYTE_ORDER_MARK, mark) == 0) {
        line += mark;
        length -= mark;
    }
    if (is_blank(line, length))
        return true;
    json_t *event = length <= HISTORY_MAX_LINE_BYTES ? json_loadb(line, length, 0, NULL) : NULL;
    json_int_t version = json_integer_value(json_object_get(event, "version"));
    double time = time_in(event, "time");
    if (version == EVENTS_VERSION && !isnan(time))
        history_take_event(record, event, time);
    else
        set_int(record, "damaged_lines", json_get_int(record, "damaged_lines") + 1);
    json_decref(event);
    return version <= EVENTS_VERSION ||
           fail_invalid(
               error,
               "%s has events of version %lld, and this Longboat reads version %d; use a newer "
               "release",
               source, (long long)version, EVENTS_VERSION);
}

bool history_record_read(json_t *record, const char *text, size_t length, size_t *used,
                         const char *source, struct error *error)
{
    size_t at = 0;
    bool read = true;
    while (read && at < length) {
        const char *newline = memchr(text + at, '\n', length - at);
        if (!newline && used)
            break;
        size_t end = newline ? (size_t)(newline - text) : length;
        read = read_line(record, text + at, end - at, source, error);
        at = end + 1;
    }
    if (used)
        *used = at;
    return read;
}

static bool read_file(json_t *record, const char *path, struct error *error)
{
    struct stat about;
    if (stat(path, &about) < 0)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    if (!S_ISREG(about.st_mode))
        return fail_invalid(error, "cannot read %s: it is not a regular file", path);
    if (about.st_size > HISTORY_MAX_FILE_BYTES)
        return fail_invalid(error, "%s is larger than the %d MiB of events that Longboat reads",
                            path, HISTORY_MAX_FILE_BYTES >> 20);
    FILE *file = fopen(path, "re");
    if (!file)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    /* By length, since a machine that crashed can leave zeros in the middle. */
    char *text = xcalloc((size_t)about.st_size + 1, 1);
    size_t length = fread(text, 1, (size_t)about.st_size, file);
    bool read = ferror(file) ? fail_invalid(error, "cannot read %s: %s", path, strerror(errno))
                             : history_record_read(record, text, length, NULL, path, error);
    free(text);
    fclose(file);
    return read;
}

json_t *history_record_load(const char *path, struct error *error)
{
    json_t *record = history_record_new();
    if (read_file(record, path, error) &&
        (history_record_has_job(record) ||
         fail_invalid(error, "%s is not a job's events: it has no job_started", path)))
        return record;
    json_decref(record);
    return NULL;
}
