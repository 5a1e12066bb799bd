/* Watching the whole job's progress, for hangs and for late ranks. Node 0 does it, by asking all
 * nodes only when a deadline has come. */
#pragma once

#include "job/generation.h"
#include "job/hang_clock.h"
#include "supervise/supervisor_state.h"
#include "supervise/watch/query_client.h"

struct watchdog {
    const struct supervisor_state *supervisor;
    struct query_client *query_client;
    struct member *member;
    struct timer *timer;
    const struct generation *generation; /* NULL while it does not watch */
    struct health_config rules;
    struct hang_clock clock;
    json_t *sections;         /* the open ones of all nodes, as of the last answer */
    const json_t *limiting;   /* the one of those that the clock has, or NULL */
    millis warned_since;      /* when the silence that was warned of began */
    struct script_scan *scan; /* NULL unless there is a --hang-timeout */
    bool has_seen_heartbeats; /* in any generation */

    /* Node 0 must hear of a section's time-out from the node whose worker has set it. */
    const struct generation *own_generation; /* also on a node that does not watch */
    millis own_timeout;                      /* the shortest here, on any node but 0; or 0 */
    struct {
        int generation;
        millis timeout;
    } heard; /* the shortest that another node has told of */

    millis look_at;
    millis asked_at;                     /* 0 unless a question is out */
    bool answer_is_stale;                /* that question was about an earlier generation */
    struct straggler_detector *lateness; /* NULL until there are heartbeats */
    json_t *late;
};

void watchdog_init(struct watchdog *watchdog, const struct supervisor_state *context,
                   struct query_client *query_client, struct member *member);
void watchdog_close(struct watchdog *watchdog);

/* For each generation. It must last until watchdog_end(). */
void watchdog_begin(struct watchdog *watchdog, const struct generation *generation);
void watchdog_end(struct watchdog *watchdog);

/* A worker on this node has begun to send them. */
void watchdog_note_heartbeats(struct watchdog *watchdog);
/* One has begun a section with the shortest time-out so far. */
void watchdog_note_section(struct watchdog *watchdog, millis timeout);
/* For each question on QUERY_PROGRESS, which is how another node tells of the same. */
void watchdog_hear(struct watchdog *watchdog, const json_t *question);
json_t *watchdog_late_ranks(const struct watchdog *watchdog);
