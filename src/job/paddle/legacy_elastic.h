/* The legacy launcher's elastic jobs: --elastic_server, --job_id and --np. */
#pragma once

#include "job/plan.h"

bool legacy_elastic_is_wanted(const struct job_spec *spec, const struct options *options);

/* Fills in the nodes. A `start_port` of 0 gives workers free ports. */
bool legacy_elastic_read(struct job_spec *spec, const struct options *options, int start_port,
                         struct error *error);

/* Adds the variables that tell of the membership. */
void legacy_elastic_describe_job(struct plan *plan);
