/* The options that Longboat adds to every dialect. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group common_options;

/* Also reads "max-restarts" and "shutdown-timeout", which each dialect lists with its own
 * variables. Call it once the workers and the nodes are known. */
bool common_options_read(struct job_spec *spec, const struct options *options, struct error *error);
