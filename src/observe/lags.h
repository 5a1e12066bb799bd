/* One look at all ranks' heartbeats: how long after the others each reached its latest steps. */
#pragma once

#include "base/alloc.h"
#include "base/heartbeat_file.h"

#include <jansson.h>
#include <stdbool.h>

/* Times are in seconds. */
struct rank_lags {
    int rank;
    int64_t beats, steps_made;
    double span; /* from its first beat to its last */

    int arrival_count;
    struct {
        int64_t step;
        double at; /* from now, so negative */
    } arrivals[HEARTBEATS_KEPT];
    double gap;       /* the median time from one arrival to the next */
    double step_time; /* which is less, if it beats only at some steps */

    /* For the steps that most ranks have reached: the time after the others' median. Sorted. */
    int lag_count;
    double lags[HEARTBEATS_KEPT];
    bool drifts; /* each lag builds on the last, which a wait for all ranks would have wiped out */
};

/* Reads what straggler_detector_update() is given, without what makes no sense. Sorted by rank. */
struct rank_lags *lags_measure(struct arena *arena, const json_t *ranks, size_t *count);

void numbers_sort(double *numbers, size_t count);

/* The median of `count` sorted numbers, at least two, without one of them that equals `own`. */
double median_of_others(const double *sorted, size_t count, double own);
