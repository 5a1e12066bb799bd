/* The `slurm` section of a backend file, and the batch script and sbatch command that follow. */
#pragma once

#include "base/fields.h"
#include "submit/submission.h"

struct slurm_options {
    const char *partition, *account, *time, *qos; /* each may be NULL */
    const char *gpus;                             /* "N" or "TYPE:N" on each node, or NULL */
    const char *memory;                           /* as sbatch takes it, or NULL */
    const char *parent_dir, *job_dir;
    millis save_time; /* before the time limit, or 0 */
    bool requeue, shield;
    struct strlist sbatch_options, srun_options;
};

/* Leaves them in the submission's `options`. */
bool slurm_options_read(struct submission *submission, struct fields *section, struct error *error);
/* Takes sizes such as "512M" and "1.5Gi", and 0 for all of a node's. */
bool slurm_parse_memory(const char *text, long long *mebibytes);

/* No user's text is in it: that comes as its arguments. */
const char *slurm_batch_script(const struct submission *submission);
struct strlist slurm_sbatch_argv(const struct submission *submission);
