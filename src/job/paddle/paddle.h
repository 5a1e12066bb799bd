/* `longboat run`: the command lines of Paddle's launchers. paddle_read() chooses one of:
 *
 *     launch.c     python -m paddle.distributed.launch, and fleetrun
 *     legacy.c     python -m paddle.distributed.fleet.launch
 *     v1_2.c       the launcher of Paddle 1.2
 *     paddlerec.c  launch.c, with the logs and variables of PaddleRec's engines
 *
 * Each fills the job spec from the options, and sets `spec->dialect` to the functions that give the
 * workers their environment. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group *const paddle_options[];

bool paddle_read(struct job_spec *spec, struct options *options, struct error *error);

/* Whether the command line is for the legacy launcher or that of Paddle 1.2. */
bool paddle_is_legacy_line(const struct options *options);
