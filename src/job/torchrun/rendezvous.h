/* torchrun's --nnodes, --master-* and --rdzv-* options. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

/* Fills in the job's id, its nodes and its store. */
bool torchrun_read_rendezvous(struct job_spec *spec, const struct options *options,
                              struct error *error);
