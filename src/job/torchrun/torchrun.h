/* `longboat torchrun`: the command line of torchrun, as of torch 2.13. */
#pragma once

#include "base/options.h"
#include "job/plan.h"

extern const struct option_group *const torchrun_options[];

/* Fills the job spec, and sets `spec->dialect` to what gives the workers their environment. */
bool torchrun_read(struct job_spec *spec, struct options *options, struct error *error);
/* The same for torch.distributed.launch, which gives the script --local-rank. */
bool torchrun_read_launch(struct job_spec *spec, struct options *options, struct error *error);
/* The same for the one process that accelerate starts without torchrun and its variables. */
bool torchrun_read_single_process(struct job_spec *spec, struct options *options,
                                  struct error *error);
/* Refuses what is wrong with some of a line's options whatever a tool adds of torchrun's own. */
bool torchrun_check_part(const struct job_spec *spec, const struct options *options,
                         struct error *error);

/* Fills in ${role_name}, ${rank}, ${local_rank} and ${hostname} like Python's string.Template. */
const char *torchrun_expand_prefix(struct arena *arena, const char *template, const char *role,
                                   const struct worker_plan *worker);
