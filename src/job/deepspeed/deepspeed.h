/* `longboat deepspeed`: the command line of DeepSpeed's launcher, as of 0.20.4. */
#pragma once

#include "job/deepspeed/resources.h"
#include "job/spec.h"

extern const struct option_group *const deepspeed_options[];

/* Whether this command is to start the hostfile's hosts through ssh, and not be a node itself. */
bool deepspeed_starts_hosts(const struct options *options,
                            const struct deepspeed_resources *resources);

/* Refuses what their launchers would, as far as that can be known here. */
bool deepspeed_check_for_hosts(const struct job_spec *spec, const struct options *options,
                               const struct hosts *hosts, struct error *error);

/* For a node. Fills the job spec, and sets `spec->dialect`. */
bool deepspeed_read(struct job_spec *spec, const struct options *options,
                    const struct deepspeed_resources *resources, struct error *error);
