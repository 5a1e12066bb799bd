/* `longboat torchrun`: the command line of torchrun, as of torch 2.13. torchrun_read() fills the
 * job spec from it, and sets `spec->dialect` to the functions that give workers their environment.
 */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group *const torchrun_options[];

bool torchrun_read(struct job_spec *spec, struct options *options, struct error *error);
