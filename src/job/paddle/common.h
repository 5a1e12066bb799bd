/* What Paddle's launchers have in common: their settings, the options that mean the same in all of
 * them, and the choice of devices. */
#pragma once

#include "base/options.h"
#include "job/devices.h"
#include "job/spec.h"

/* A stage of a heterogeneous training pipeline: a range of trainers, or of heter workers. */
struct paddle_stage {
    const char *device;
    int first;
    int size;
};

/* What Paddle's dialects need beyond the rest of the job spec. */
struct paddle_settings {
    const char *device_variable;  /* such as FLAGS_selected_gpus */
    struct strlist device_values; /* its value for each worker; empty on CPUs */
    const char *backend;          /* for PADDLE_DISTRI_BACKEND, or NULL to leave it alone */
    const char *own_address;      /* in 1.2, which takes it from POD_IP and not from the list */
    bool auto_cluster;
    bool overwrite_logs;

    /* Of parameter-server jobs, where `device_values` are assigned round-robin. */
    const char *with_gloo;
    bool has_both_lists; /* --servers and --trainers */
    struct paddle_stage *stages;
    int stage_count;
};

/* Reads the options that mean the same in every launcher. The workers and nodes must be known. */
bool paddle_read_common(struct job_spec *spec, const struct options *options, struct error *error);

/* Fails on any of Paddle's options that was given and is not in `allowed`, a list of names
 * separated by spaces. `launcher` is for the message. */
bool paddle_reject_other_options(const struct options *options, const char *allowed,
                                 const char *launcher, struct error *error);

/* Runs the script under Python, with coverage if WITH_COVERAGE is ON. */
bool paddle_python_command(struct job_spec *spec, const struct options *options,
                           struct error *error);

/* The labels in `chosen`, or those of all `devices` if that option was not given. */
struct strlist paddle_chosen_labels(struct arena *arena, const struct devices *devices,
                                    const struct option_value *chosen);

/* The positions of those labels among `devices`. */
bool paddle_select_devices(struct arena *arena, const struct devices *devices,
                           const struct option_value *chosen, struct strlist *positions,
                           struct error *error);

const char *paddle_device_variable(struct arena *arena, const struct devices *devices);

/* A worker's index in Paddle's own order, where the servers come before the trainers. */
int paddle_worker_index(const struct role_counts *counts, int rank);
