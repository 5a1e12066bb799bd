/* Where torchrun's workers write: <run id>_<suffix>/attempt_<n>/<local rank>/ in the log directory.
 */
#pragma once

#include "base/options.h"
#include "job/plan.h"

struct torchrun_logs {
    bool discarded; /* --log-dir /dev/null */
    const char *role;
    const char *template; /* of the prefix of --tee */
    const char *run_dir;
    struct bitset redirected[CHANNEL_COUNT];
    struct bitset teed[CHANNEL_COUNT];
    struct bitset shown; /* empty for all */
    struct strlist needles[CHANNEL_COUNT];
};

/* The job's id and number of workers must be known. */
bool torchrun_logs_read(struct torchrun_logs *logs, struct job_spec *spec,
                        const struct options *options, struct error *error);

void torchrun_logs_plan_job(const struct torchrun_logs *logs, struct plan *plan);
void torchrun_logs_plan_worker(const struct torchrun_logs *logs, struct plan *plan,
                               struct worker_plan *worker);
void torchrun_logs_make_dirs(const struct torchrun_logs *logs, struct plan *plan);

/* Fills in ${role_name}, ${rank}, ${local_rank} and ${hostname}, as Python's string.Template would.
 */
const char *torchrun_expand_prefix(struct arena *arena, const char *template, const char *role,
                                   const struct worker_plan *worker);
