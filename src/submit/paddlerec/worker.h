/* PaddleRec's worker role: the variables of a job's processes, and running as one of them. */
#pragma once

#include "base/env.h"
#include "submit/paddlerec/config.h"

#include <stdio.h>

/* A cluster's thread count is the CPU_NUM in `variables`, if that is set. */
void rec_worker_set_variables(const struct rec_runner *runner, struct env *variables);
void rec_worker_print(const struct env *variables, FILE *stream);

/* Whether a platform, or another submission, has started this process as a cluster's worker. */
bool rec_is_worker(void);

/* Runs the runner's command with no launcher, and returns its exit status. If `is_last`, the
 * command replaces this process. */
int rec_worker_run(const struct rec_runner *runner, bool is_last);
/* Only checks that it could, and in a dry run prints the command. */
bool rec_worker_check(const struct rec_runner *runner, bool dry_run, struct error *error);
