/* How a submitted job stands, by its directory and by Slurm's word. */
#pragma once

#include "submit/back_end.h"
#include "submit/slurm/locker.h"
#include "submit/slurm/queue.h"

struct slurm_job {
    struct locker locker;
    struct ticket ticket;
    int nodes;
    const char *home; /* the name of the default cluster where it was submitted, or NULL */
};

void slurm_job_note(const struct slurm_job *job, struct job_record *job_record);
struct slurm_job slurm_job_of(struct arena *arena, const struct job_record *job_record);

/* True if the job has left its outcome, so that the controller need not be asked. */
bool standing_by_dir(const struct slurm_job *job, struct submission_state *progress);
struct submission_state standing_by_sighting(const struct slurm_job *job,
                                             const struct sighting *sighting);
/* By both. The secrets of a job that has ended are removed. */
bool standing_find(const struct slurm_job *job, struct sighting *sighting,
                   struct submission_state *progress, struct error *error);

bool slurm_job_cancel(const struct slurm_job *job, bool now, struct error *error);

int slurm_follow(struct submission *submission, struct job_record *job_record);
