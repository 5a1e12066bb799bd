/* Waiting for a job, never silently and never for ever. */
#pragma once

#include "cli/watch/jobs.h"

/* A run of questions that got no answer. Start it zeroed. */
struct silence {
    millis since;
};

/* Call it after each question. It warns of `error` once, and fails when it has lasted too long. */
bool silence_bear(struct silence *silence, bool answered, struct error *error);

/* Gives the launchers of a job that has ended a moment to leave this machine. */
void job_await_launchers(struct job *job);

/* A wait for the effect of an order. */
struct vigil {
    millis began, deadline, remark_at;
};

struct vigil vigil_begin(millis timeout);
/* Sleeps a little, and less at first. False once the deadline has passed. */
bool vigil_pause(const struct vigil *vigil);
/* Whether it is time to say what is being waited for. */
bool vigil_should_remark(struct vigil *vigil);
/* What a reply on QUERY_STATUS says is still going on, such as "ranks 0-3 to exit". */
const char *vigil_describe(struct arena *arena, const json_t *reply);
