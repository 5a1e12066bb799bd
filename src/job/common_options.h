/* The options that Longboat adds to every dialect. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group common_options;
/* For standbys, hangs and bad nodes. */
extern const struct option_group recovery_options;

/* Reads both groups, the rendezvous options, and "max-restarts" and "shutdown-timeout", which each
 * dialect defines itself. Call it once the workers and the nodes are known. */
bool common_options_read(struct job_spec *spec, const struct options *options, struct error *error);
