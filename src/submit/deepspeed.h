/* Starting the hosts of a `longboat deepspeed` job, as a submission to the ssh back end. As under
 * DeepSpeed, each has the working directory and the Python at the same paths as this machine. */
#pragma once

#include "base/options.h"
#include "job/hostfile.h"
#include "job/spec.h"

/* `spec` is as spec_init() leaves it. Follows the job, and returns its exit status. */
int deepspeed_submit(const struct job_spec *spec, const struct options *options,
                     struct hosts *hosts);
