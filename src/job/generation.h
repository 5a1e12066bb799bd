/* A generation is one start of the job's workers on one set of nodes: their ranks, addresses and
 * ports. This node's ports stay reserved, by bound sockets, until the generation is closed. */
#pragma once

#include "job/early_error.h"
#include "job/spec.h"

struct generation {
    struct arena arena;
    int number;
    int restarts; /* after failures, before this generation */
    int max_restarts;
    int64_t run_id;                /* lasts across restarts; 0 in a dry run */
    bool follows_workers;          /* some have run in an earlier generation of the job */
    struct early_error last_error; /* of the attempt before, if to repeat it would end the job */
    bool saves_first; /* nodes that are now spares hold training state that the others lack */

    int nodes;
    int node_rank;
    int trainer_nodes; /* those that have trainers */
    int trainer_node_rank;
    struct strlist hosts; /* by node rank; empty in a job that has no use for them */
    const char *address;  /* this node's */
    struct role_counts roles;
    int *ranks; /* of this node's workers */

    const char *store_host; /* of the frameworks' store: the node of rank 0 */
    int store_port;
    struct strlist endpoints; /* "host:port" for every rank, if the dialect has them */
    const char *barrier;      /* the endpoint of Paddle's gloo barrier, or NULL */
    const char *interface;    /* that has `address`, if the frameworks would choose another */

    int *reservations;
    int reservation_count;
};

/* Fills in what the spec alone determines, and reserves no port. */
void generation_init(struct generation *generation, const struct job_spec *spec);

/* The same, and reserves this node's ports. A free store port differs from `last_store_port`. Close
 * the generation even if this fails. */
bool generation_open(struct generation *generation, const struct job_spec *spec,
                     int last_store_port, struct error *error);
void generation_close(struct generation *generation);

/* The frameworks count trainers only. */
static inline int generation_world_size(const struct generation *generation)
{
    return generation->roles.of[ROLE_TRAINER];
}

/* 0 if it has no barrier. */
int generation_barrier_port(const struct generation *generation);

/* Gives each worker of each node the port `first_port` + its local rank. */
bool endpoints_in_sequence(struct job_spec *spec, int first_port, struct error *error);
/* Gives each of this node's workers a free port. */
void endpoints_on_free_ports(struct job_spec *spec);
