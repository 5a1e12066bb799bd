/* Slurm's commands (squeue, sacct, scontrol and scancel), what they print, and the variables that
 * would change what they do. */
#pragma once

#include "base/error.h"

struct slurm_job_id {
    const char *id;      /* the submission's, which tells the job from a later one of its number */
    const char *number;  /* Slurm's */
    const char *cluster; /* or NULL for the default one */
};

struct slurm_job_info {
    bool is_known; /* else the controller has forgotten the job, and the rest is empty */
    const char *state, *reason, *nodes;
    int wait_status; /* of its batch script */
    int restarts;
    bool may_requeue;
    bool is_preempted;
};

/* Reads what `sbatch --parsable` prints. */
bool sbatch_parse(struct arena *arena, const char *output, struct slurm_job_id *job);
/* False if it has a line for the job that makes no sense. */
bool squeue_parse(struct arena *arena, const char *output, const struct slurm_job_id *job,
                  struct slurm_job_info *info);
/* False if it has no line for the job that makes sense. */
bool sacct_parse(struct arena *arena, const char *output, const struct slurm_job_id *job,
                 struct slurm_job_info *info);
bool slurm_state_is(const struct slurm_job_info *info, const char *state);
bool slurm_state_is_queued(const struct slurm_job_info *info);

/* The job that this process is part of, and how often it has been requeued. */
struct slurm_job_id slurm_own_job(const char *id);
int slurm_own_restarts(void);
/* Unsets the variables that would filter or redirect Slurm's commands. */
void slurm_unset_filters(void);
/* The same, and those of an allocation that this process is in, which are another job's. */
void slurm_unset_allocation(void);

/* False if the controller does not answer, or an interrupt comes first. */
bool slurm_squeue(struct arena *arena, const struct slurm_job_id *job, struct slurm_job_info *info,
                  struct error *error);
/* What the cluster's accounting has of a job that the controller has forgotten. False if nothing.
 */
bool slurm_sacct(struct arena *arena, const struct slurm_job_id *job, struct slurm_job_info *info);
/* A value of slurm.conf, on the cluster that commands go to by default. NULL after a failure. */
const char *slurm_config_value(struct arena *arena, const char *name, struct error *error);
/* Call slurm_squeue() first, since the number may have passed to another job. */
bool slurm_scancel(struct arena *arena, const struct slurm_job_id *job, struct error *error);
bool slurm_requeue(struct arena *arena, const struct slurm_job_id *job, struct error *error);
