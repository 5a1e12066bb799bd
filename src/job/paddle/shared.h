/* What the three generations of Paddle's launcher have in common. */
#pragma once

#include "base/options.h"
#include "job/devices.h"
#include "job/plan.h"

struct paddle_settings {
    const char *device_variable; /* such as FLAGS_selected_gpus */
    struct strlist selections;   /* its value for each worker; none on CPUs */
    const char *backend;         /* for PADDLE_DISTRI_BACKEND, or NULL to leave it alone */
    const char *own_address;     /* in 1.2, which takes it from POD_IP and not from the list */
    bool auto_cluster;
    bool overwrite_logs;
};

bool paddle_read_current(struct job_spec *spec, struct paddle_settings *settings,
                         struct options *options, struct error *error);
bool paddle_read_legacy(struct job_spec *spec, struct paddle_settings *settings,
                        const struct options *options, struct error *error);
bool paddle_read_1_2(struct job_spec *spec, struct paddle_settings *settings,
                     const struct options *options, struct error *error);

/* Reads the options that mean the same in all three. The number of workers must be known. */
bool paddle_read_shared(struct job_spec *spec, struct paddle_settings *settings,
                        const struct options *options, struct error *error);

/* Refuses any of Paddle's options that was given and is not in `known`, which ends with NULL. */
bool paddle_refuse_others(const struct options *options, const char *const *known,
                          const char *launcher, struct error *error);

/* Runs the script under Python, with coverage if WITH_COVERAGE asks for it. */
bool paddle_python_command(struct job_spec *spec, const struct options *options,
                           struct error *error);

/* The positions among `devices` of the labels in `chosen`, or of all if that was not given. */
bool paddle_select_devices(struct arena *arena, const struct devices *devices,
                           const struct option_value *chosen, struct strlist *positions,
                           struct error *error);

/* The variables and log that every generation gives. */
void paddle_describe_job(struct plan *plan);
void paddle_describe_worker(struct plan *plan, struct worker_plan *worker);

/* What the current and legacy generations add to those. */
void paddle_describe_modern_job(struct plan *plan);
void paddle_describe_modern_worker(struct plan *plan, struct worker_plan *worker);

/* A path in the log folder. */
const char *paddle_log_path(struct plan *plan, const char *format, ...) PRINTF_LIKE(2);
