#include "observe/events.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/say.h"

#include <unistd.h>

void events_open(struct event_log *log, const char *folder, bool shown)
{
    struct arena arena = {0};
    const char *path = arena_printf(&arena, "%s/events.jsonl", folder);
    *log = (struct event_log){.fd = file_open_log(path, false, 0666), .shown = shown};
    arena_free(&arena);
}

static int collect(const char *text, size_t length, void *line)
{
    buffer_append(line, text, length);
    return 0;
}

/* Half a line on a full disk would spoil the next one too, so it is taken back. */
static void write_whole(struct event_log *log, const struct buffer *line)
{
    if (write_all(log->fd, line->data, line->length) == line->length)
        log->size += (off_t)line->length;
    else if (ftruncate(log->fd, log->size) < 0)
        events_close(log);
}

void events_add(struct event_log *log, const char *name, json_t *fields)
{
    json_t *event =
        json_pack("{si sf ss}", "version", EVENTS_VERSION, "time", clock_wall(), "event", name);
    json_object_update(event, fields);
    struct buffer line = {0};
    /* Thirteen digits give the time to the millisecond. */
    json_dump_callback(event, collect, &line, JSON_COMPACT | JSON_REAL_PRECISION(13));
    if (log->shown)
        say(SAY_INFO, "%s", buffer_text(&line));
    buffer_add(&line, "\n");
    if (log->fd >= 0)
        write_whole(log, &line);
    buffer_free(&line);
    json_decref(event);
    json_decref(fields);
}

void events_close(struct event_log *log)
{
    if (log->fd >= 0)
        close(log->fd);
    log->fd = -1;
}
