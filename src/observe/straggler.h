/* Names the ranks that are persistently late, from their heartbeats. It does no I/O.
 *
 * Ranks in lockstep all step at the same rate, so a late one is one that reaches most steps well
 * after the others. Where ranks run free, it is one that keeps stepping more slowly. Free
 * ranks that happen to stay within a step of each other look as if they were in lockstep. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct straggler_detector;

struct straggler {
    int rank;
    double seconds; /* by which it reaches each step later, or by which its steps are longer */
    const char *text;
    bool is_new; /* in the first look of a spell */
};

struct straggler_detector *straggler_detector_new(void);
/* Takes NULL too. */
void straggler_detector_free(struct straggler_detector *lateness);

/* Call it every few seconds. `ranks` is an untrusted array of {"rank", "beats":
 * heartbeats_to_json(), "delay": seconds since that was made}. Returns how many are late. They are
 * in the order of their ranks, and valid until the next call. */
int straggler_detector_update(struct straggler_detector *lateness, const json_t *ranks,
                              const struct straggler **late);
