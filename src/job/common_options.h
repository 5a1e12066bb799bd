/* The options that Longboat adds to every dialect. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

#define MOST_RESTARTS 1000000000

extern const struct option_group common_options;

/* Also reads "max-restarts" and "shutdown-timeout", which each dialect lists with its own
 * variables. Call it once the number of workers is known. */
bool common_options_read(struct job_spec *spec, const struct options *options, struct error *error);

/* Reads "N" or "MIN:MAX", and refuses a job of more than one node. */
bool require_one_node(const struct options *options, const char *name, const char *advice,
                      struct error *error);
