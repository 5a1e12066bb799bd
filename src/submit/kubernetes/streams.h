/* Shows the logs of a job's pods, with a `kubectl logs` for each. */
#pragma once

#include "submit/kubernetes/cluster.h"

enum {
    /* With logs that have not ended, and of which nothing arrives. */
    LOG_PATIENCE = 60000
};

struct streams;

/* With `follows` false, each log is shown as far as it goes now. */
struct streams *streams_new(const struct job_record *job_record, bool follows);
/* Starts those that are new, and those that have broken off. */
void streams_update(struct streams *streams, const struct survey *survey);
/* Returns at `until`, at an interrupt, or with true when a stream has ended. */
bool streams_pump(struct streams *streams, millis until);
/* When a log last moved, and what came had been shown. A slow reader thus uses up no patience. */
millis streams_heard_at(const struct streams *streams);
/* Whether all logs of the last update have been shown to their end, or been given up. */
bool streams_are_done(const struct streams *streams);
void streams_free(struct streams *streams);
