/* `--compat paddlerec`: paddle.distributed.launch with the logs and variables of PaddleRec. */
#pragma once

#include "job/paddle/common.h"

bool paddlerec_read(struct job_spec *spec, struct options *options, struct error *error);

/* A first word `python` or `python3` is the launcher's Python, and `sh` is bash if there is one. */
bool paddlerec_read_command(struct job_spec *spec, const struct options *options,
                            struct error *error);
