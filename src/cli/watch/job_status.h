/* What `longboat status` shows of a job at one moment: its nodes' answers where they give any, and
 * its history for the rest. It does no I/O.
 *
 * Unknown values are NULL, -1 or NAN, as in node_status.h, and null in JSON. */
#pragma once

#include "cli/watch/jobs.h"
#include "observe/history.h"
#include "observe/node_status.h"

struct restart_status {
    double time;
    int generation;   /* that ended, or in which a server restarted alone */
    const char *kind; /* one of generation_end_names, or "server" */
    const char *cause;
    double recovery;
    const char *recovery_until; /* one of progress_sign_names */
    int64_t lost_steps;
};

/* Of a job that was submitted from this machine. */
struct submission_status {
    const char *id, *back_end, *script;
    double submitted;
    int exit_status;
    const char *stage, *where, *detail; /* from its back end; not in a list of jobs */
};

struct job_status {
    double time;

    /* The summary, which is all that a list of jobs has. */
    const char *name, *job_name, *job_id, *script, *host;
    double started, ended;
    enum run_state state;
    const char *outcome;
    int exit_status;
    int generation, active_nodes, active_ranks;
    int64_t step;
    double steps_per_second, progress_age;

    const char *cause; /* of the last generation's end, if that was abnormal */
    const char *error;
    const char *node_sizes; /* such as "2,4,8", or NULL */
    double restart_window;
    int max_restarts, counted_restarts;
    double training_share;
    struct state_status training_state;
    int64_t lost_steps;
    struct restart_status *restarts;
    int restart_count;
    struct node_status *nodes; /* by node rank, and then those with none */
    int node_count;
    struct rank_status *ranks;
    int rank_count;
    struct strlist missing; /* descriptions of the nodes that are left out */
    struct submission_status *submission;
};

struct job_list {
    double time;
    struct job_status *jobs;
    int job_count;
    struct submission_status *submissions;
    int submission_count;
};

struct status_sample {
    const struct status_reply *reply; /* NULL if the job gave none */
    millis at;
    struct arena arena; /* of the reply, and of the status that is built from it */
};

/* Both point into their arguments. `reply` and `history` may be NULL. */
struct job_status job_status_summary(struct arena *arena, const struct job *job,
                                     const struct status_reply *reply,
                                     const struct job_history *history);
/* The CPU use is that since `before`. */
struct job_status job_status_build(struct arena *arena, const struct job *job,
                                   const struct status_sample *before,
                                   const struct status_sample *now,
                                   const struct job_history *history);

/* What `status --json` prints. */
json_t *job_status_to_json(const struct job_status *status);
json_t *job_list_to_json(const struct job_list *list);
/* Takes any JSON, and leaves out `submission`. With NULL, every member is unknown. */
struct job_status job_status_from_json(struct arena *arena, json_t *json);
