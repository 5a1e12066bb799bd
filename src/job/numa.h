/* Choosing CPUs near each worker's GPU, with torchrun's four modes. */
#pragma once

#include "base/bitset.h"
#include "base/error.h"
#include "job/spec.h"

#define NUMA_MODES "node|socket|exclusive|core-complex"

struct numa_machine {
    struct arena *arena;
    const char *sysfs;     /* where it is mounted */
    struct bitset allowed; /* the CPUs that this process may use */
    const int *gpu_nodes;  /* the NUMA node of each visible GPU */
    int gpu_count;
};

bool numa_choose_cpus(const struct numa_machine *machine, const char *mode, int gpu,
                      struct bitset *cpus, struct error *error);

/* This machine's NUMA nodes that have a CPU for this process; at least 1. */
int numa_count_nodes(void);
/* The first hardware thread of each core among `cpus`. */
struct bitset numa_one_cpu_per_core(const struct bitset *cpus);

/* Fills `spec->cpus`. Worker i is taken to use GPU i. */
bool numa_bind_workers(struct job_spec *spec, const char *mode, struct error *error);
