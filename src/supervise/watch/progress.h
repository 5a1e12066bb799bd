/* The workers' progress (output, heartbeats and sections): a node's reply to QUERY_PROGRESS, and
 * the watchdog's sum of those replies.
 *
 * The nodes' clocks differ, so times travel as ages in milliseconds. */
#pragma once

#include "supervise/attempt.h"

/* A rank that is in a section. */
struct open_section {
    int rank;
    const char *name;       /* of the innermost */
    const char *limited_by; /* the innermost that has a time-out */
    millis timeout;         /* that one's, or 0 */
    millis progress_at;     /* when it began to run, or 0 if that is not known */
};

/* Each time is the latest on any node, or 0. */
struct job_progress {
    bool is_complete; /* all nodes have replied */
    millis output_at, heartbeat_at, section_at;
    millis pause_at; /* when a node was last suspended, or held up by its disk */
    bool expects_heartbeats;
    struct open_section *sections;
    int section_count;
};

/* This node's reply. `with_heartbeats` adds each rank's, for the straggler detector. */
json_t *progress_to_json(const struct attempt *attempt, const struct worker_activity *activity,
                         millis paused_at, bool with_heartbeats);
/* From a query's result, which is not trusted. */
struct job_progress progress_from_json(struct arena *arena, const json_t *result, millis now);
/* The "timeout" of a JSON object; 0 if it has none that is valid. */
millis progress_timeout_from_json(const json_t *object);
/* A new array of the "ranks" of all replies in a query's result. */
json_t *progress_ranks_from_json(const json_t *result);

/* Of any section that a worker has begun in this attempt, or 0. */
millis progress_shortest_timeout(const struct attempt *attempt);

/* Whether a script or a compiled program has calls that send heartbeats. The Python package
 * declares the same when it is imported, which also covers `-m` and helper modules. But that may
 * come after slow imports that print, and never comes from a standby or a compiled program that has
 * not asked for it. */
bool script_text_has_heartbeats(const char *text, size_t length);
