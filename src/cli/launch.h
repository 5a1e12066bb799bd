/* The commands that launch a job. They differ only in their dialect. */
#pragma once

#include "cli/commands.h"
#include "job/spec.h"

typedef bool spec_reader(struct job_spec *spec, struct options *options, struct error *error);

/* Both run this node's part of the job, or its dry run, and return the exit status. */
int launch(struct invocation *invocation, spec_reader *read_spec);
int launch_spec(struct invocation *invocation, const struct job_spec *spec);
