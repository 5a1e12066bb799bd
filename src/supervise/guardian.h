/* A launcher is two processes, so that either can clean up after the other is killed.
 *
 * The guardian is the one that the user started. It stays in the user's process group, where it
 * receives the signals, and passes them down a pipe. The supervisor, its child, does the work from
 * a session of its own, and takes the end of that pipe for the guardian's death. Both are
 * subreapers, so whichever survives inherits the workers and kills them. */
#pragma once

#include "supervise/supervisor.h"

/* Runs the job and returns the launcher's exit status. The strings of `process_argv`, which is
 * the one that main() was given, are overwritten in the supervisor. */
int guardian_run(const struct job_spec *spec, char **process_argv);

/* Fills in the sets of signals in `link`, and blocks those that are to be read. */
void guardian_take_signals(const struct job_spec *spec, struct guardian_link *link);
/* Acts on SIGTSTP. Returns when the shell resumes the job, or at once if no shell could. */
void guardian_suspend_self(void);
