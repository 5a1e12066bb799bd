/* Names the ranks that are persistently late, from their heartbeats. It does no I/O.
 *
 * Ranks in lockstep all step at the same rate, so a late one is one that reaches most steps well
 * after the others. Where ranks run free, it is one that keeps stepping more slowly. Free
 * ranks that happen to stay within a step of each other look as if they were in lockstep. */
#pragma once

#include <jansson.h>
#include <stdbool.h>

struct lateness;

struct late_rank {
    int rank;
    double seconds; /* by which it reaches each step later, or by which its steps are longer */
    const char *text;
    bool is_news; /* in the first look of a spell */
};

struct lateness *lateness_new(void);
/* Takes NULL too. */
void lateness_free(struct lateness *lateness);

/* Call it every few seconds. `ranks` is an untrusted array of {"rank", "beats":
 * heartbeats_to_json(), "delay": seconds since that was made}. Returns how many are late. They are
 * in the order of their ranks, and valid until the next call. */
int lateness_look(struct lateness *lateness, const json_t *ranks, const struct late_rank **late);
