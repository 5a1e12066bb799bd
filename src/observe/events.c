#include "observe/events.h"

#include "base/buffer.h"
#include "base/clock.h"
#include "base/files.h"
#include "base/json.h"
#include "base/log.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct event_file {
    struct file_queue *queue;
    char *path;
    int fd;
    off_t size;
    bool is_corrupt; /* by half a line that could not be removed */
    json_t *offsets; /* for the next event, or NULL */
};

/* Half a line on a full disk would corrupt the next one too, so it is removed. */
static void write_line(struct event_file *file, const char *line, size_t length)
{
    if (file->fd < 0)
        file->fd = file_open_log(file->path, false, 0666);
    if (file->fd >= 0 && write_all(file->fd, line, length) == length) {
        file->size += (off_t)length;
        return;
    }
    file_queue_report(file->queue, file->path, errno);
    file->is_corrupt = file->fd >= 0 && ftruncate(file->fd, file->size) < 0;
}

static void write_task(void *context, const void *line, size_t length)
{
    struct event_file *file = context;
    struct arena arena = {0};
    struct buffer text = {0};
    buffer_append(&text, line, length - 1);
    if (file->offsets)
        buffer_printf(&text, ",\"log_offsets\":%s", json_finish(file->offsets, &arena));
    file->offsets = NULL;
    buffer_add(&text, "}\n");
    if (!file->is_corrupt)
        write_line(file, text.data, text.length);
    buffer_free(&text);
    arena_free(&arena);
}

static void find_offsets_task(void *context, const void *data, size_t length)
{
    struct event_file *file = context;
    const struct worker_logs *workers = data;
    file->offsets = json_array();
    for (size_t i = 0; i < length / sizeof *workers; i++) {
        json_t *pair = json_array();
        for (int channel = 0; channel < CHANNEL_COUNT; channel++) {
            struct logfile *log = workers[i].of[channel];
            json_array_append_new(pair, log ? json_integer(logfile_state(log).start) : json_null());
            logfile_release(log);
        }
        json_array_append_new(file->offsets, pair);
    }
}

static void close_task(void *context, const void *data, size_t length)
{
    (void)data;
    (void)length;
    struct event_file *file = context;
    if (file->fd >= 0)
        close(file->fd);
    free(file->path);
    free(file);
}

void events_open(struct event_log *log, struct file_queue *queue, const char *dir,
                 const char *temp_dir)
{
    struct arena arena = {0};
    *log = (struct event_log){.queue = queue, .file = xcalloc(1, sizeof *log->file), .copy = -1};
    *log->file = (struct event_file){
        .queue = queue, .path = xstrdup(arena_printf(&arena, "%s/" EVENTS_FILE, dir)), .fd = -1};
    if (temp_dir)
        log->copy = open(temp_dir, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    arena_free(&arena);
}

static void move_copy_to_memory(struct event_log *log)
{
    int memory = memfd_create("events", MFD_CLOEXEC);
    if (log->copy >= 0) {
        copy_bytes(log->copy, memory);
        close(log->copy);
    }
    log->copy = memory;
}

/* It stops growing at the size that readers accept. */
static void add_to_copy(struct event_log *log, const struct buffer *line)
{
    ssize_t length = (ssize_t)line->length;
    if (log->copy_size > MAX_EVENT_FILE_BYTES)
        return;
    if (pwrite(log->copy, line->data, line->length, log->copy_size) != length) {
        move_copy_to_memory(log);
        if (pwrite(log->copy, line->data, line->length, log->copy_size) != length)
            return;
    }
    log->copy_size += length;
}

static int append_to_line(const char *text, size_t length, void *line)
{
    buffer_append(line, text, length);
    return 0;
}

json_t *event_new(const char *name, json_t *fields)
{
    json_t *event =
        json_pack("{si sf ss}", "version", EVENTS_VERSION, "time", clock_wall(), "event", name);
    json_object_update_new(event, fields);
    return event;
}

void events_add_with_offsets(struct event_log *log, const char *name, json_t *fields,
                             const struct worker_logs *logs, int workers)
{
    json_t *event = event_new(name, fields);
    struct buffer line = {0};
    /* Thirteen digits give the time to the millisecond. */
    json_dump_callback(event, append_to_line, &line, JSON_COMPACT | JSON_REAL_PRECISION(13));
    if (file_queue_has_room(log->queue, LOAD_RECORDS)) {
        for (int i = 0; i < workers * CHANNEL_COUNT; i++) /* another queue may close them */
            logfile_retain(logs[i / CHANNEL_COUNT].of[i % CHANNEL_COUNT]);
        if (logs)
            file_queue_add(log->queue, find_offsets_task, log->file, logs,
                           (size_t)workers * sizeof *logs);
        file_queue_add(log->queue, write_task, log->file, line.data, line.length);
    }
    if (log->shown)
        log_info("%s", buffer_text(&line));
    buffer_add(&line, "\n");
    add_to_copy(log, &line);
    if (log->listener)
        log->listener(log->context, line.data, line.length);
    buffer_free(&line);
    json_decref(event);
}

void events_add(struct event_log *log, const char *name, json_t *fields)
{
    events_add_with_offsets(log, name, fields, NULL, 0);
}

void events_close(struct event_log *log)
{
    file_queue_add(log->queue, close_task, log->file, NULL, 0);
    if (log->copy >= 0)
        close(log->copy);
    log->copy = -1;
}
