/* `longboat run`: the command lines of Paddle's three generations of launcher. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group *const paddle_options[];

/* Picks the generation that the command line is written for, and fills the spec. */
bool paddle_read(struct job_spec *spec, struct options *options, struct error *error);

/* Whether the line is for the legacy launcher or that of 1.2. */
bool paddle_is_legacy_line(const struct options *options);
