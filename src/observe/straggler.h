/* Detects stragglers, the ranks that are persistently late, from their heartbeats. It does no I/O.
 *
 * Ranks in lockstep all step at the same rate, so a straggler is one whose lag, its time at a step
 * after the others' median, is large at most steps. Where ranks run free, it is one whose steps
 * keep taking longer than the others' median. Both tests have hysteresis. Free ranks that happen to
 * stay within a step of each other look as if they were in lockstep. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct straggler_detector;

struct straggler {
    int rank;
    double seconds; /* by which it reaches each step later, or by which its steps are longer */
    const char *text;
    bool is_new; /* it was not one at the update before */
};

struct straggler_detector *straggler_detector_new(void);
/* Takes NULL too. */
void straggler_detector_free(struct straggler_detector *detector);

/* Call it every few seconds. `ranks` is an untrusted array of {"rank", "beats":
 * heartbeats_to_json(), "delay": seconds since that was made}. Returns how many stragglers there
 * are. They are in the order of their ranks, and valid until the next call. */
int straggler_detector_update(struct straggler_detector *detector, const json_t *ranks,
                              const struct straggler **stragglers);
