/* The job's record: one JSON object on each line of events.jsonl. docs/events.md has the format. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <sys/types.h>

enum {
    EVENTS_VERSION = 1
};

struct event_log {
    int fd;
    off_t size;
    bool shown; /* on the console too */
};

/* A log that cannot be written is no reason to stop training, so these never fail. */
void events_open(struct event_log *log, const char *folder, bool shown);

/* Takes over `fields`. */
void events_add(struct event_log *log, const char *name, json_t *fields);
void events_close(struct event_log *log);
