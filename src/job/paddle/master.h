/* The current launcher's --master and --nnodes, and the options that go with them. */
#pragma once

#include "job/spec.h"

/* By its option, or by a cluster's list of endpoints. */
bool master_is_given(const struct job_spec *spec, const struct options *options);

/* Whether the script is `run_check`, which stands for Paddle's test of two nodes or more. */
bool master_runs_check(const struct options *options);

/* Fills in the nodes of a job that lists none: a lone one, or those that are to meet. */
bool master_read_nodes(struct job_spec *spec, const struct options *options, struct error *error);

/* Reads --master, if that is given, and the elastic options. */
bool master_read_rules(struct job_spec *spec, const struct options *options, struct error *error);
