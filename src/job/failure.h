/* A failed attempt: which worker caused it, how the others ended, and what happens next.
 *
 * Each node describes its own workers in a struct node_failure. The coordinator merges those into
 * one struct failure (job/root_cause.h), which every node prints and records as its
 * "attempt_failed" event.
 *
 * The structs own nothing: their strings and arrays are in their maker's arena. Any string may be
 * NULL for none, and those that were parsed are NULL only where a comment says so. Ranks are
 * global, and a set of them is a list such as "0,2-5". */
#pragma once

#include "base/buffer.h"
#include "job/outcome.h"
#include "job/roles.h"

enum {
    MAX_FAILURE_LINES = 8,
    MAX_FAILURE_ERRORS = 2048,
    MAX_CANDIDATES_PER_NODE = 512,
};

enum failure_reason {
    REASON_EXIT, /* the worker exited with an error, or a signal killed it */
    REASON_OUT_OF_MEMORY,
    REASON_LIKELY_OUT_OF_MEMORY, /* the OOM kill was counted for the machine, not for the cgroup */
    REASON_HUNG,
    REASON_STUCK_RAISING, /* it raised an exception, and then failed to exit */
    REASON_LEFT_EARLY,    /* it exited with 0 while the others needed it */
    REASON_LOST_PEER,     /* no rank showed a cause, so this is only the first victim */
    REASON_TIMED_OUT,     /* the same, for a victim of a time-out */
    REASON_UNKNOWN,       /* in an event of a later release */
};

struct worker_id {
    int rank, local_rank, node_rank;
    const char *host;
    int pid;
    const char *log; /* the file with its standard error, or NULL */
};

struct failure_cause {
    struct worker_id worker;
    enum failure_reason reason;
    int exit_code, signal;
    int oom_kills;       /* during the attempt */
    int64_t peak_memory; /* in bytes, or 0 if unknown */
    bool was_stopped;    /* it had raised, and had not exited */
    /* The first line of the error or NULL, and the lines to quote. Both are of `quoted_rank`. */
    const char *exception;
    struct strlist lines;
};

/* Other ranks that failed with an error of their own. */
struct failure_error {
    const char *ranks;
    const char *exception; /* or NULL */
};

/* When no rank showed a cause: the ranks that the victims most likely waited for. */
struct failure_suspect {
    const char *ranks; /* blank if there is no suspect */
    const char *other_stopped;
    /* Of the lowest of `ranks`. */
    struct worker_id worker;
    const char *where;
    bool was_stopped;
    bool is_outside; /* of any collective */
    int64_t awaited; /* the number of the collective that it never entered, or 0 */
};

struct failure_hang {
    double seconds; /* that the job was allowed to make no progress */
    bool in_startup;
    bool is_clear;       /* the cause's stack stood out from the others */
    const char *summary; /* of the stacks */
    const char *section; /* whose time-out it was, or NULL */
};

struct failure_next {
    enum outcome action; /* OUTCOME_OPEN for a restart */
    int restarts;        /* before this failure */
    int max_restarts;
    double window;    /* in seconds, or 0 if restarts count for ever */
    int used;         /* of `max_restarts`, before this failure */
    bool is_repeated; /* all ranks have repeated an early error, and that ends the job */
    double delay;     /* in seconds */
    bool asked_for;   /* the exit status asked for a restart that is not counted */
};

struct failure {
    int attempt;
    double seconds; /* from the attempt's start */
    int status;
    int nodes;
    struct role_counts roles;
    struct failure_cause cause;
    int quoted_rank; /* the cause's, unless that left early and a victim's error is quoted */

    const char *followed;    /* victims of a lost connection or a time-out */
    const char *also_failed; /* for reasons of their own */
    const char *stopped;     /* by Longboat */
    struct failure_error *errors;
    int error_count;

    struct failure_suspect suspect;
    struct failure_hang hang; /* only with REASON_HUNG */
    struct failure_next next;
};

/* As events and metrics have it. */
const char *failure_reason_name(enum failure_reason reason);

/* Whether the cause is only a victim, for lack of anything better. */
static inline bool failure_is_unexplained(const struct failure *failure)
{
    return failure->cause.reason == REASON_LOST_PEER || failure->cause.reason == REASON_TIMED_OUT;
}

/* The fields of an "attempt_failed" event. */
json_t *failure_to_json(const struct failure *failure);
/* Takes any JSON, of any release: a member that is missing or out of range gets a default. */
void failure_from_json(struct arena *arena, const json_t *json, struct failure *failure);
const struct failure *failure_copy(struct arena *arena, const struct failure *failure);

/* Groups ranks by their exception. Start it zeroed. */
struct failure_error_groups {
    struct failure_error_group *items;
    int count;
};

/* Keeps the pointer `exception`, which may be NULL. */
void failure_errors_add(struct failure_error_groups *groups, const char *ranks,
                        const char *exception);
/* Moves the groups into `failure`. */
void failure_errors_finish(struct failure_error_groups *groups, struct arena *arena,
                           struct failure *failure);

/* How likely a worker is to be the cause, judging by its error alone. Higher is likelier. */
enum cause_priority {
    CAUSE_NONE,
    CAUSE_VICTIM, /* the framework lost a peer, or timed out waiting for one */
    CAUSE_BROKEN_CONNECTION,
    CAUSE_UNKNOWN_ERROR,
    CAUSE_OWN_ERROR, /* a crash, or an error that no peer's failure is known to bring about */
};

/* What root causes are chosen by. */
struct evidence {
    enum cause_priority priority;
    millis began_after, began_by; /* bounds on when the worker began to fail */
    bool is_silent;        /* it gave no error, so it may have begun to fail long before it ended */
    bool is_proven_victim; /* the framework itself reported that a peer was missing */
    int order;             /* in which the failures were noticed */
};

/* How likely a rank is to be holding up the others. Higher is likelier. */
enum suspicion {
    SUSPICION_NONE,
    SUSPICION_WAITING, /* in a collective */
    SUSPICION_UNKNOWN,
    SUSPICION_OUTSIDE, /* of any collective */
    SUSPICION_STUCK,
    SUSPICION_BEHIND, /* by the collectives' numbers, which only the coordinator can compare */
};

/* A rank that may become a suspect. */
struct suspect_candidate {
    struct worker_id worker;
    bool was_stopped;
    /* From its stack. */
    enum suspicion suspicion;
    const char *where;
    /* From its log: a process group or NULL, and the last collectives that it entered and completed
     * there. They count from 1, and -1 is none. */
    const char *group;
    int64_t entered, completed;
};

/* How the workers of one node ended. Zeroed, it says that none failed. */
struct node_failure {
    /* Of the likeliest cause here. The nodes' clocks differ, so a node sends times that are
     * relative to the moment of sending. */
    struct evidence evidence;
    /* As if this node were the whole job. With CAUSE_NONE it has only the other ranks. */
    struct failure failure;
    /* The first trainer that exited with 0 by itself, if its reason is REASON_LEFT_EARLY. */
    struct failure_cause early_exit;
    struct suspect_candidate *candidates;
    int candidate_count;
};

json_t *node_failure_to_json(const struct node_failure *node);
/* As tolerant as failure_from_json(). */
void node_failure_from_json(struct arena *arena, const json_t *json, struct node_failure *node);
struct node_failure node_failure_copy(struct arena *arena, const struct node_failure *node);
