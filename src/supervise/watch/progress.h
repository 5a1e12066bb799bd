/* The progress of this node's workers, for the watchdog, for `longboat status` and for the record.
 */
#pragma once

#include "supervise/attempt.h"

/* The ages in milliseconds of the last "output", "heartbeat" and "section_change", each perhaps
 * null; "expects_heartbeats"; and "sections", with an entry for each rank that is in one: its
 * "rank" and the "name" of the innermost; and if any has a time-out, that one's name as
 * "limited_by", its "timeout", and the age of the rank's last "progress". */
json_t *progress_describe(const struct attempt *attempt, const struct worker_activity *signs);

/* Of any section that a worker has begun in this attempt, or 0. */
millis progress_shortest_timeout(const struct attempt *attempt);

/* Adds the events on what the workers' files hold. Call it before the attempt is closed. */
void progress_record(const struct attempt *attempt);

/* In milliseconds; null for 0. */
json_t *progress_age_of(millis at);
