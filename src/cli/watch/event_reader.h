/* A job's history, kept up to date. Events come from each launcher, or else from its file. */
#pragma once

#include "cli/watch/jobs.h"

/* Both members are by the launchers' names. */
struct event_source {
    json_t *records;
    json_t *offsets;
};

/* A zeroed one is empty. A launcher answers from a copy of its events, whose offsets differ from
 * its file's. */
struct chronicle {
    struct event_source answers, files;
};

/* Reads what is new, and returns the model of observe/history.h, or NULL. */
json_t *chronicle_update(struct chronicle *chronicle, struct job *job, struct error *error);
void chronicle_free(struct chronicle *chronicle);
