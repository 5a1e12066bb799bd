/* Waiting for a job, never silently and never for ever. */
#pragma once

#include "cli/watch/jobs.h"

/* A run of questions that got no answer. Start it zeroed. */
struct retry_timer {
    millis since;
};

/* Call it after each question. It warns of `error` once, and fails when it has lasted too long. */
bool retry_timer_update(struct retry_timer *silence, bool answered, struct error *error);

/* Gives the launchers of a job that has ended a moment to leave this machine. */
void job_wait_for_launchers(struct job *job);

/* A wait for the effect of an order. */
struct poll_deadline {
    millis began, deadline, remark_at;
};

struct poll_deadline poll_deadline_start(millis timeout);
/* Sleeps a little, and less at first. False once the deadline has passed. */
bool poll_deadline_sleep(const struct poll_deadline *vigil);
/* Whether it is time to say what is being waited for. */
bool poll_deadline_should_log(struct poll_deadline *vigil);
/* What a reply on QUERY_STATUS says is still going on, such as "ranks 0-3 to exit". */
const char *vigil_describe(struct arena *arena, const json_t *reply);
