/* Runs the command of `longboat exec`, which is called the tool here, and answers for the jobs that
 * it starts.
 *
 * The tool has a session of its own, as a worker has, so that signals come to this process alone.
 * While a job runs, they go to its launcher and not to the tool, which would kill the job or leave
 * it behind. The tool sees its launcher exit, and can clean up. */
#pragma once

#include "supervise/exec/exec_dir.h"

/* Returns the exit status: that of the signal that stopped it, or else of the last job if that
 * failed, or else the tool's. Uses the spec's temporary directory, shutdown time-out, name and
 * --on-event. */
int tool_run(const struct job_spec *spec, const struct exec_settings *settings,
             const struct strlist *argv);
