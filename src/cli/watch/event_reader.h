/* Keeps a job's history up to date, by reading only the events that are new. They come from each
 * launcher that answers, and from the files of the others. */
#pragma once

#include "cli/watch/jobs.h"
#include "observe/history.h"

/* The history is in `arena`. NULL if no events can be read. With `files_only` the launchers are not
 * queried. */
const struct job_history *job_read_history(struct job *job, bool files_only, struct arena *arena,
                                           struct error *error);
