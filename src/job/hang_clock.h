/* Computes when a job counts as hung, from the times of its last output, heartbeat and change of
 * section. It does no I/O; supervise/watch/watchdog.c feeds it. */
#pragma once

#include "job/spec.h"

/* A section's time-out, and when its rank last made progress. */
struct section_limit {
    millis timeout; /* 0 for none */
    millis progress_at;
};

/* Each time is the latest on any node, or 0. */
struct hang_clock {
    millis started_at;
    millis output_at;
    millis heartbeat_at;
    millis section_at;   /* when one last began or ended */
    millis pause_at;     /* when the job was last suspended, which is no fault of its own */
    millis importing_at; /* when a rank was seen still importing, so that start-up was not over */
    millis warned_at;    /* 0 again once there has been progress */
    bool expects_heartbeats;
    struct section_limit section; /* of those that are open, the first to run out */
    millis shortest_section;      /* the shortest time-out that any has had, or 0 */
};

/* 0 if there has been none. */
millis hang_clock_progress_at(const struct hang_clock *clock);
/* When the present silence began, leaving out pauses. */
millis hang_clock_quiet_since(const struct hang_clock *clock);
bool hang_clock_is_in_startup(const struct hang_clock *clock);

/* Keeps `limit` and returns true if it runs out before the one that the clock has. */
bool hang_clock_offer_section(struct hang_clock *clock, struct section_limit limit);

/* The one that applies now: a section's, --startup-timeout or --hang-timeout. */
millis hang_clock_timeout(const struct hang_clock *clock, const struct health_config *config);
/* When the job is hung, unless there is progress first. NEVER with no time-out. */
millis hang_clock_due_at(const struct hang_clock *clock, const struct health_config *config);
/* The same for the warning, which is given once for each silence. */
millis hang_clock_warn_at(const struct hang_clock *clock, const struct health_config *config);
/* When to query the nodes again. */
millis hang_clock_poll_at(const struct hang_clock *clock, const struct health_config *config,
                          millis now);
