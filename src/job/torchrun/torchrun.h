/* `longboat torchrun`: the command line of torchrun, as of torch 2.13. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group *const torchrun_options[];

bool torchrun_read(struct job_spec *spec, struct options *options, struct error *error);
