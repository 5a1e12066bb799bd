/* The `slurm:` section of a backend file, and the script and command that follow from it. */
#pragma once

#include "base/clock.h"
#include "submit/submission.h"

struct slurm_wishes {
    const char *partition, *account, *time, *qos; /* each may be NULL */
    const char *gpus;                             /* "N" or "TYPE:N" on each node, or NULL */
    const char *memory;                           /* as sbatch takes it, or NULL */
    const char *dir;                              /* which the job's own goes into */
    millis warning;                               /* before the time limit, or 0 */
    bool requeue, shield;
    struct strlist sbatch_options, srun_options;
};

/* Leaves them in the submission's `settings`. */
bool wishes_read(struct submission *submission, const struct value *section, struct error *error);

/* Takes sizes such as "512M" and "1.5Gi", and 0 for all of a node's. */
bool wishes_parse_memory(const char *text, long long *mebibytes);

const char *wishes_dir(const struct submission *submission);
/* No user's text is in it: that comes as its arguments. */
const char *wishes_script(const struct submission *submission);
struct strlist wishes_sbatch_line(const struct submission *submission);
