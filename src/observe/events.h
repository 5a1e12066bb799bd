/* Writes a launcher's event log: events.jsonl, with one JSON object on each line. The writes go
 * through a file queue, so a slow disk never blocks the caller. launcher_record.h reads it back. */
#pragma once

#include "job/plan.h"
#include "observe/logfile.h"

#include <jansson.h>

#define EVENTS_FILE "events.jsonl"

enum {
    EVENTS_VERSION = 1,
    /* What readers accept. A failure of a node with 8 workers takes about 4 KB. */
    MAX_EVENT_FILE_BYTES = 256 << 20,
    MAX_EVENT_LINE_BYTES = 4 << 20,
};

struct event_log {
    struct file_queue *queue;
    struct event_file *file; /* used only on the queue's thread */
    /* An unnamed local file to answer queries from, since the log directory may hang; or -1. */
    int copy;
    off_t copy_size;
    bool shown; /* on the console too */
    /* Optional. It gets each line, with its newline. */
    void (*listener)(void *context, const char *line, size_t length);
    void *context;
};

/* A log that cannot be written is no reason to stop training, so these never fail. With no
 * `temp_dir` the copy is in memory. */
void events_open(struct event_log *log, struct file_queue *queue, const char *dir,
                 const char *temp_dir);

/* Both take over `fields`. */
json_t *event_new(const char *name, json_t *fields);
void events_add(struct event_log *log, const char *name, json_t *fields);

struct worker_logs {
    struct logfile *of[CHANNEL_COUNT];
};

/* The same, and in events.jsonl the event gets "log_offsets", once the queue has opened those. */
void events_add_with_offsets(struct event_log *log, const char *name, json_t *fields,
                             const struct worker_logs *logs, int workers);
void events_close(struct event_log *log);
