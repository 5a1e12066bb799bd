/* One launcher's events.jsonl, parsed into a struct, at once or as the events arrive.
 *
 * The events are not trusted. Every number is range-checked, but texts are as recorded and must be
 * escaped for display. Times are seconds since the epoch, on the launcher's own clock. A time or
 * duration that is not known is NAN, which fmin() and fmax() skip; a number that is not known is
 * -1. A text is NULL only where its comment says so. */
#pragma once

#include "base/error.h"
#include "job/failure.h"
#include "job/roles.h"
#include "observe/node_status.h"

#include <stdint.h>
#include <sys/types.h>

#define NO_STEP INT64_MIN

struct worker_record {
    int rank;
    struct role_rank role;
    int pid;
    const char *logs[2];    /* of stdout and stderr; either may be NULL */
    int64_t log_offsets[2]; /* where this worker's output begins in those */
    double exited_at;
    int exit_code, signal;
    enum {
        WORKER_START_PLAIN, /* without --standby */
        WORKER_START_WARM,
        WORKER_START_COLD,
    } start;
    const char *why_cold; /* or NULL */
};

/* A time without progress that the watchdog warned of. */
struct stall {
    double start, warned_at, end;
};

/* The time spent in the sections of one name, which a script marks with longboat.section(). */
struct timed_section {
    const char *name;
    int64_t count;
    double seconds, longest;
};

/* A section that a rank was in when its attempt ended. */
struct unfinished_section {
    const char *name;
    int rank;
    bool has_timeout;
};

/* The steps that a node made with one longboat.State, from its restore on. */
struct state_run {
    const char *dir;
    const char *source;            /* of the restore, as in the event */
    int64_t first_step, last_step; /* the last is not known until the run has ended */
    double restored_at, committed_at;
};

/* This launcher's part in one generation. */
struct attempt_record {
    int generation;
    int store_port; /* tells generations of the same number apart */
    int nodes, node_rank;
    int rank_count; /* on all nodes; 0 if it is not recorded */
    int restarts;   /* that count against max_restarts, as of its start */
    double start, signalled_at, end;
    struct worker_record *workers;
    int worker_count;

    double first_output, last_output, first_heartbeat, last_heartbeat, last_section_change;
    int64_t step; /* of the last heartbeat, or NO_STEP */
    bool expects_heartbeats;
    struct stall *stalls;
    int stall_count;
    struct timed_section *sections;
    int section_count;
    struct unfinished_section *unfinished_sections;
    int unfinished_section_count;
    struct state_run *state_runs;
    int state_run_count;

    const struct failure *failure; /* or NULL */
    double failed_after, hung_for; /* seconds */
    const char *change;            /* the membership change that may have ended it, or NULL */
    double changed_at;
    bool restart_requested;

    /* Set only in a job's history. */
    int launcher; /* index into its launchers */
    bool is_lost; /* the launcher's events stop before its workers did */
};

enum incident_kind {
    INCIDENT_MEMBERSHIP_CHANGE,
    INCIDENT_SERVER_RESTART, /* of one parameter server, within a generation */
    INCIDENT_STRAGGLER,
    INCIDENT_HANG_WARNING,
    INCIDENT_KIND_COUNT,
};

/* An event that the report lists by itself. */
struct incident {
    enum incident_kind kind;
    double time;
    int generation;
    int subject;         /* the server's index, or the straggler's rank */
    double seconds;      /* of updates lost, of lag, or without progress */
    const char *text;    /* for a server, the checkpoint that it restarted from, or NULL */
    int launcher, order; /* only in a job's history; `order` breaks ties in time */
};

struct incidents {
    struct incident *items;
    int count;
};

struct launcher_record {
    /* From "job_started". Without that, `start` is NAN and the texts are NULL. */
    double start;
    const char *name, *host, *job_id, *submission, *script, *dialect, *log_dir, *control;
    const char *job_name, *node_sizes; /* each may be NULL */
    double restart_window;             /* in seconds, or 0 */
    int pid, min_nodes, max_nodes, max_restarts;
    int node_rank; /* as requested */

    struct attempt_record *attempts;
    int attempt_count;
    struct incidents incidents[INCIDENT_KIND_COUNT];
    struct state_status state; /* of the directory that was restored last; without `step` */
    double state_changed_at;
    double set_aside_at;
    const char *why_set_aside; /* or NULL */
    double last_event;
    int damaged_lines;

    /* From "job_ended". Without that, `end` is NAN and the texts are NULL. */
    double end;
    int status;
    const char *outcome; /* as outcome_name(), or one that a later release has added */
    const char *error;   /* or NULL */

    bool is_running;     /* for the caller to set, since events cannot show it */
    bool omits_workers;  /* for the caller to set, to save memory */
    double clock_offset; /* only in a job's history: what aligns its times */

    /* The parser's own. */
    struct arena *arena;
    struct early_cold_start *early_cold_starts;
    int early_cold_start_count;
};

struct launcher_record *launcher_record_new(struct arena *arena);

/* Parses the next events, and returns how many bytes that took: an unfinished last line is left for
 * the next call. Unknown events and damaged lines are skipped. Fails with -1 on a newer version of
 * the format, naming `source`. */
ssize_t launcher_record_parse(struct launcher_record *record, const char *bytes, size_t length,
                              const char *source, struct error *error);

/* Parses a whole file. NULL if that cannot be read, is too large or holds no job. */
struct launcher_record *launcher_record_load(struct arena *arena, const char *path,
                                             struct error *error);

/* Whether it has had a "job_started" event. */
bool launcher_record_has_job(const struct launcher_record *record);

/* Whether two launchers served one job at the same time. A node and its replacement may never have
 * done so, so a job is the transitive closure of this. */
bool launcher_records_share_job(const struct launcher_record *a, const struct launcher_record *b);
