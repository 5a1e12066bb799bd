/* The commands that launch a job. They differ only in their dialect. */
#pragma once

#include "cli/commands.h"
#include "job/spec.h"

/* Runs this node's part of the job, or its dry run, and returns the exit status. */
int launch_spec(struct invocation *invocation, const struct job_spec *spec);
