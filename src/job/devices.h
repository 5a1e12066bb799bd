/* Finding the accelerators that a job may use, from the visibility variables or from NVML. */
#pragma once

#include "base/env.h"

struct devices {
    const char *type;      /* "gpu", "xpu", or the name of one of Paddle's custom devices */
    bool custom;           /* a device that a Paddle plug-in drives */
    const char *variable;  /* the one that lists devices of this type */
    bool listed;           /* the labels come from that variable, not from counting */
    struct strlist labels; /* opaque; none means that the job runs on CPUs */
};

/* The entries of a visibility variable, up to the first empty or negative one, where CUDA stops. */
struct strlist devices_parse_list(struct arena *arena, const char *list);

/* NVIDIA GPUs: those in CUDA_VISIBLE_DEVICES, or without it all that NVML counts. */
struct devices devices_find_gpus(struct arena *arena, const struct env *env);

/* Whether CUDA_VISIBLE_DEVICES lists GPUs, and which. It calls no driver. */
struct devices devices_listed_gpus(struct arena *arena, const struct env *env);

/* As torch.cuda.device_count() would, which goes by AMD's lists too. */
int devices_count_for_torch(struct arena *arena, const struct env *env);

/* Devices of the first type that the environment names, in Paddle's order; else NVIDIA GPUs. */
struct devices devices_find(struct arena *arena, const struct env *env);
