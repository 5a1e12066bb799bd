#include "state/pacer.h"

#include <math.h>

#define BUDGET 0.009 /* which leaves room for error */
#define LATENCY_MARGIN 1.5
#define SHORTEST_STEP 1e-7

static double smooth(double average, double sample)
{
    return average > 0 ? (average + sample) / 2 : sample;
}

/* The copying thread slows the script only as far as that keeps the cores busy. */
void pacer_add(struct pacer *pacer, struct pacer_sample sample)
{
    double training = fmax(sample.elapsed - sample.blocked, SHORTEST_STEP);
    double load = fmin(1, fmax(0, sample.training_cpu - sample.mapping) / training / pacer->cores);
    pacer->cost =
        smooth(pacer->cost, fmax(0, sample.blocked - sample.mapping) + sample.copy_cpu * load);
    pacer->latency = smooth(pacer->latency, fmax(0, sample.latency - sample.mapping));
    pacer->step_time = fmax(training / (double)sample.steps, SHORTEST_STEP);
}

int64_t pacer_interval(const struct pacer *pacer, double longest)
{
    if (pacer->step_time == 0)
        return 1;
    double seconds = fmin(longest, fmax(pacer->cost / BUDGET, pacer->latency * LATENCY_MARGIN));
    return (int64_t)fmax(1, ceil(seconds / pacer->step_time));
}
