/* The state of a job that was submitted to Slurm: from the outcome in its directory if there is
 * one, else from the controller, else from the accounting. */
#pragma once

#include "submit/back_end.h"
#include "submit/slurm/commands.h"
#include "submit/slurm/job_dir.h"

struct slurm_job {
    struct slurm_dir dir;
    struct slurm_job_id id;
    int nodes;
    const char *home; /* the name of the default cluster where it was submitted, or NULL */
};

/* For the job's record. */
json_t *slurm_job_to_json(const struct slurm_job *job);
struct slurm_job slurm_job_load(struct arena *arena, const struct job_record *record);

struct submission_state slurm_job_state_from_info(const struct slurm_job *job,
                                                  const struct slurm_job_info *info);
/* `info` is zeroed if the controller was not needed. An ended job's directory is retired. */
bool slurm_job_inspect(const struct slurm_job *job, struct slurm_job_info *info,
                       struct submission_state *state, struct error *error);
bool slurm_job_cancel(const struct slurm_job *job, bool now, struct error *error);

/* Prunes the directories of this user's jobs in `parent` that ended long ago. */
void slurm_prune(const char *parent);
