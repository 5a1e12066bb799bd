/* The hosts that a `deepspeed` command line chooses, and the slots on each. A slot is a device's
 * number on its host, and gets one worker. */
#pragma once

#include "base/options.h"
#include "job/hostfile.h"

#define DEFAULT_HOSTFILE "/job/hostfile"

struct deepspeed_resources {
    struct hosts hosts; /* each with its `devices`; without a hostfile, only this machine */
    bool has_hostfile;
};

/* Whether a value of --hostfile stands for no file. */
bool deepspeed_is_no_hostfile(const char *path);

/* In a submitted job the scheduler has chosen the devices, so --num_gpus counts among those. */
bool deepspeed_read_resources(const struct options *options, const struct env *env,
                              bool is_submitted, struct deepspeed_resources *resources,
                              struct error *error);

/* Applies a list such as "a@b:0,2". Hosts keep their order, and each that is left gets its
 * `devices`. */
bool deepspeed_filter_hosts(struct arena *arena, const struct option_value *filter, bool excludes,
                            struct hosts *hosts, struct error *error);
