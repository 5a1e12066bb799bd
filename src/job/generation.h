/* A generation is one start of the job's workers, with ports reserved for as long as it lasts. */
#pragma once

#include "base/error.h"
#include "job/spec.h"

struct generation {
    struct arena arena;
    int number;
    const char *store_host; /* where rank 0 hosts the frameworks' store */
    int store_port;
    struct strlist endpoints; /* "host:port" for every rank, if the dialect has them */
    const char *barrier;      /* likewise, or NULL */
    int *reservations;
    int reservation_count;
};

/* A fresh store port differs from `last_store_port`. Close the generation even if this fails. */
bool generation_open(struct generation *generation, const struct job_spec *spec, int number,
                     int last_store_port, struct error *error);
void generation_close(struct generation *generation);

/* Gives each worker of each node the port `first_port` + its local rank. */
bool endpoints_in_sequence(struct job_spec *spec, int first_port, struct error *error);

/* Gives each worker of a job on one node a free port. */
void endpoints_on_free_ports(struct job_spec *spec);
