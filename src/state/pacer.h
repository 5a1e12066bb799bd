/* Chooses how many steps to leave between snapshots, so that they cost under 1% of the time. It
 * does no I/O, and its times are in seconds. */
#pragma once

#include <stdint.h>

/* What happened from one snapshot's commit to the next one's. */
struct pacer_sample {
    int64_t steps;
    double elapsed;
    double blocked;      /* for which the script waited for Longboat */
    double mapping;      /* of a new slot, for which it may have waited, and will not again */
    double copy_cpu;     /* of the copying thread */
    double training_cpu; /* of the rest of the process */
    double latency;      /* until the round's outcome came */
};

/* Start it zeroed, but for the first member. */
struct pacer {
    double cores; /* this rank's share of the node's */
    double cost, latency, step_time;
};

void pacer_add(struct pacer *pacer, struct pacer_sample sample);
/* 1 until it has a sample. The steps take `longest` at most. */
int64_t pacer_interval(const struct pacer *pacer, double longest);
