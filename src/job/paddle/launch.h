/* python -m paddle.distributed.launch and fleetrun, in their modes collective, rpc and ps. */
#pragma once

#include "job/paddle/common.h"

bool paddle_read_launch(struct job_spec *spec, struct options *options, struct error *error);

/* The same, without reading the options' environment variables or the command. */
bool paddle_read_launch_job(struct job_spec *spec, const struct options *options,
                            struct error *error);
