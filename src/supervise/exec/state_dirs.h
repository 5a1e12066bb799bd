/* Gives each job of one `longboat exec` a state directory of its own, or a sweep's second job would
 * go on from the end of its first.
 *
 * The first has --state-dir itself, and later ones have job-2, job-3 and so on in it. Each has a
 * file that describes its job, so that a script which runs again may skip some. The nodes do not
 * talk before they choose: they agree because each sees the same jobs in the same order. */
#pragma once

#include "base/options.h"

/* Changes --state-dir if need be. `claims` is the directory in which this exec's launchers note
 * their choices. */
bool state_dirs_choose(struct options *options, const char *claims, struct error *error);
/* The job has succeeded, so no job with other arguments will take its directory. */
void state_dirs_finish(void);
