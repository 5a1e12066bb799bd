/* A Slurm job's private directory, which the submitting machine and all of its nodes see. Beside
 * the job files it has the batch script, a copy of the program, the consoles, and two small files
 * through which the job is told to stop and reports its outcome. */
#pragma once

#include "submit/submission.h"

#define PROGRAM_FILE "longboat"
#define SCRIPT_FILE "batch.sh"
#define LOG_FILE "slurm.log"

struct slurm_dir {
    struct arena *arena;
    const char *path;
};

struct slurm_outcome {
    int status;
    const char *reason; /* or NULL, where the launchers have reported it */
};

#define SLURM_CANCELLED ((struct slurm_outcome){STATUS_STOPPED, "it was cancelled"})

enum slurm_stop_request {
    SLURM_STOP_NONE,
    SLURM_STOP_GRACEFUL,
    SLURM_STOP_KILL,
};

const char *slurm_dir_file(struct slurm_dir dir, const char *name);
/* A file of one node in one run of the job. They sort by run, and then by node. */
const char *slurm_dir_node_file(struct slurm_dir dir, int restarts, int node, const char *suffix);

bool slurm_dir_create(struct slurm_dir dir, const struct submission *submission, const char *script,
                      struct error *error);
/* Its parent goes too, if that is then empty. */
void slurm_dir_remove(struct slurm_dir dir);
/* Whether it is this user's, is a job's, and has not changed for ENDED_JOB_RETENTION. */
bool slurm_dir_has_expired(struct slurm_dir dir);
/* Removes Longboat's own files, and the directory if it has no others. */
void slurm_dir_prune(struct slurm_dir dir);
/* Removes what only a job that may still start needs: its secrets and the program. */
void slurm_dir_retire(struct slurm_dir dir);

/* Slurm passes no signal to a job that it is ending, so the request to kill one goes this way. */
void slurm_dir_request_stop(struct slurm_dir dir, enum slurm_stop_request request);
enum slurm_stop_request slurm_dir_stop_request(struct slurm_dir dir);

/* The job has ended for good. It retires the directory too. */
void slurm_dir_write_outcome(struct slurm_dir dir, struct slurm_outcome outcome);
bool slurm_dir_read_outcome(struct slurm_dir dir, struct slurm_outcome *outcome);
bool slurm_outcome_parse(struct arena *arena, const char *text, struct slurm_outcome *outcome);
/* Whether the batch script has ever got as far as this directory. */
bool slurm_dir_was_reached(struct slurm_dir dir);
