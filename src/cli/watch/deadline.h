/* Timeouts for the commands that poll a job, so that no wait is silent or endless. */
#pragma once

#include "base/clock.h"
#include "base/error.h"

/* How long queries have gone unanswered. Start it zeroed. */
struct retry_timer {
    millis failing_since;
};

/* Call it after each query. It warns of `error` once, and fails when that has lasted too long. */
bool retry_timer_update(struct retry_timer *timer, bool answered, struct error *error);

/* A wait for the effect of an action. */
struct poll_deadline {
    millis started_at, expires_at, next_log_at;
};

struct poll_deadline poll_deadline_start(millis timeout);
/* Sleeps a little, and less at first. False once the deadline has passed. */
bool poll_deadline_sleep(const struct poll_deadline *deadline);
/* Whether it is time to log what is being waited for. */
bool poll_deadline_should_log(struct poll_deadline *deadline);
