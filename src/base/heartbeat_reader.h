/* A worker's heartbeats, as its launcher sees them. Nothing in the worker's file is trusted. */
#pragma once

#include "base/clock.h"
#include "base/heartbeat_file.h"

#include <jansson.h>
#include <stdbool.h>

struct step_arrival {
    int64_t step;
    millis at;
};

struct heartbeat_summary {
    uint64_t count;
    millis first_at, last_at; /* as clock_now() */
    int64_t step;
    double steps_per_second; /* over several seconds; 0 if unknown; falls when beats stop */
    uint64_t steps_made;     /* since the first beat */
    struct step_arrival
        arrivals[HEARTBEATS_KEPT]; /* when the latest steps were reached, oldest first */
    int arrival_count;
    uint64_t arrivals_so_far; /* with those that are no longer kept */
};

/* False, with `beats` zeroed, if there has been none. */
bool heartbeats_read(const char *path, struct heartbeat_summary *beats);

/* The same from a copy of the file. `now` is in nanoseconds, and was taken after the copy. */
bool heartbeats_interpret(const struct heartbeat_file *file, int64_t now,
                          struct heartbeat_summary *beats);

/* For another node, whose clock differs: {"count", "step", "steps_made", "span": from the first
 * beat to the last, "arrivals": [steps before "step", age, ...]}, in whole milliseconds. */
json_t *heartbeats_to_json(const struct heartbeat_summary *beats);
json_t *heartbeats_to_json_at(const struct heartbeat_summary *beats, millis now);
