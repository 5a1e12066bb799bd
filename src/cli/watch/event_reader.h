/* Keeps a job's history up to date, by reading only the events that are new. They come from each
 * launcher that answers, and from the files of the others. */
#pragma once

#include "cli/watch/jobs.h"
#include "observe/history.h"

/* Start it zeroed. */
struct event_reader {
    bool files_only;              /* do not query the launchers */
    struct event_source *sources; /* one for each launcher */
    int count;
    struct arena arena, history_arena;
};

/* The history lasts until the next call. NULL if no events can be read. */
const struct job_history *event_reader_update(struct event_reader *reader, struct job *job,
                                              struct error *error);
void event_reader_free(struct event_reader *reader);
