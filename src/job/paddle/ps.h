/* Parameter-server jobs: what the current and legacy launchers give them alike. */
#pragma once

#include "job/paddle/shared.h"
#include "job/paddle/variables.h"

bool paddle_read_ps(struct job_spec *spec, struct paddle_settings *settings,
                    const struct options *options, struct error *error);
bool paddle_read_legacy_ps(struct job_spec *spec, struct paddle_settings *settings,
                           const struct options *options, struct error *error);

/* Whether --run_mode, or any option that only such a job has, asks for one. */
bool paddle_wants_ps(const struct options *options);

/* Call it once the spec says whether this is a dry run. */
bool ps_check_host(struct job_spec *spec, struct error *error);

/* The endpoints of `count` workers of a role, from its `first` on, joined by commas. */
const char *ps_endpoints(struct plan *plan, enum role role, int first, int count);

void ps_describe_job(struct plan *plan);
void ps_describe_worker(struct plan *plan, struct worker_plan *worker);

/* That barrier ignores GLOO_SOCKET_IFNAME. */
void ps_warn_of_barrier(const struct plan *plan);
