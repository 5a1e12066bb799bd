/* python -m paddle.distributed.fleet.launch: collective, elastic and parameter-server jobs. */
#pragma once

#include "job/paddle/common.h"

bool paddle_read_legacy(struct job_spec *spec, const struct options *options, struct error *error);
