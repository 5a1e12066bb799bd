/* Detects hangs and stragglers over the whole job.
 *
 * Node 0 does it, by polling: when job/hang_clock.h says that a hang could be due, it queries all
 * nodes for their progress, and if there has been none, for their stacks. It then reports the hang
 * to the coordinator. The other nodes only tell it of their sections' time-outs, so that it polls
 * often enough. */
#pragma once

#include "job/generation.h"
#include "job/hang_clock.h"
#include "supervise/watch/progress.h"
#include "supervise/watch/query_client.h"

#include <stdatomic.h>

struct watchdog {
    const struct supervisor_state *supervisor;
    struct query_client *query_client;
    const struct generation *generation; /* NULL between watchdog_end() and watchdog_begin() */
    bool is_watching;                    /* this is node 0 of it, or has no other node to go by */
    struct timer *timer;
    millis timer_at;

    /* On the node that watches. */
    struct health_config config;
    struct hang_clock clock;
    millis queried_at;
    bool is_querying;
    bool is_hung;                 /* the stacks are queried for a report, and not for a warning */
    bool query_is_stale;          /* it was about an earlier generation */
    struct job_progress progress; /* as of the last query */
    struct arena progress_arena;
    const struct open_section *limiting; /* the one of its sections that the clock has, or NULL */
    millis warned_since;                 /* when the silence that was warned of began */
    bool has_scanned_script;
    atomic_bool script_has_heartbeats;
    bool has_seen_heartbeats;              /* in any generation */
    struct straggler_detector *stragglers; /* NULL until there are heartbeats */
    const struct straggler *late;          /* those that it has found */
    int late_count;

    /* The shortest time-outs of sections. */
    millis own_timeout; /* here, on a node that does not watch; or 0 */
    struct {
        int generation;
        millis timeout;
    } announced; /* by another node */
};

void watchdog_init(struct watchdog *watchdog, const struct supervisor_state *supervisor,
                   struct query_client *query_client);
void watchdog_close(struct watchdog *watchdog);

/* For each generation, which must last until watchdog_end(). */
void watchdog_begin(struct watchdog *watchdog, const struct generation *generation);
void watchdog_end(struct watchdog *watchdog);

/* A worker on this node has begun to send them. */
void watchdog_note_heartbeats(struct watchdog *watchdog);
/* One has begun a section with the shortest time-out so far. */
void watchdog_note_section(struct watchdog *watchdog, millis timeout);
/* For each QUERY_PROGRESS, which is how another node announces the same. */
void watchdog_note_query(struct watchdog *watchdog, const json_t *query);
