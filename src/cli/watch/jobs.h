/* A job as the watching commands see it: the launchers that were found to belong to it, and queries
 * and actions that reach it through whichever of them is left. */
#pragma once

#include "cli/watch/control_client.h"
#include "cli/watch/launchers.h"
#include "observe/node_status.h"

struct job {
    struct arena *arena;
    const char *name;           /* safe to print */
    struct launchers launchers; /* those whose files were found */
    struct job_address address; /* has a token if the job was named by its coordinator's address */
    bool is_running;            /* and could be queried, when that was last tried */
    struct strlist searched;    /* names of the nodes whose files have been looked for */
    struct event_source *sources; /* how far event_reader.c has read each launcher's events */
    int source_count;
};

struct jobs {
    struct job *items;
    int count;
};

/* Groups launchers by their job. Give them oldest first, and the jobs are in that order too. */
struct jobs jobs_from_launchers(struct arena *arena, struct launchers launchers);

/* The launcher whose state stands for the job's. NULL if the job has only an address. */
const struct launcher *job_primary_launcher(const struct job *job);

/* Checks its launchers' files and processes again. */
void job_refresh(struct job *job);
/* Adds those of its launchers whose files are here, but which started after it was found. */
void job_add_late_launchers(struct job *job);
/* Gives the launchers of a job that has ended a moment to exit, and then refreshes it. */
void job_wait_for_launchers(struct job *job);

/* Whether a launcher of it runs on this machine. */
bool job_is_alive(const struct job *job);
/* Whether it runs, or may on another host. */
bool job_may_be_running(const struct job *job);
/* A word or two, such as "running", "failed (1)" or "killed". */
const char *job_state_text(struct arena *arena, const struct job *job);

/* As control_client_call(). If no launcher is left, it clears `is_running`. Nodes that answer are
 * added to `launchers` if their files can be found here. */
json_t *job_query(struct job *job, enum query_kind kind, const json_t *params, struct error *error);
/* QUERY_STATUS, parsed into `arena`. */
const struct status_reply *job_query_status(struct job *job, struct arena *arena,
                                            struct error *error);
bool job_send_action(struct job *job, enum control_action action, struct error *error);
