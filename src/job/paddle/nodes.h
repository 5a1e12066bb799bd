/* The nodes of a Paddle job. They are either listed beforehand (--ips, or a cluster's variables)
 * and need no rendezvous, or they join at --master. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

/* Whether --nnodes allows just one node. */
bool nodes_is_single(const struct options *options);

/* Reads a port from the variable `name`, and leaves `port` alone if that is not set. */
bool nodes_read_port(const struct job_spec *spec, const char *name, int *port, struct error *error);

/* Listed nodes. */

/* Fills `spec->nodes.hosts` from `list`, which the flag or variable `source` gave. */
bool nodes_read_list(struct job_spec *spec, const char *source, const char *list,
                     struct error *error);

/* Finds this node in the list: as `own_address` if that is not NULL, else by its addresses. */
bool nodes_find_self(struct job_spec *spec, const char *source, const char *own_address,
                     struct error *error);

/* Takes this node's index in the list from PADDLE_TRAINER_ID, as PaddleCloud sets it. */
bool nodes_read_rank(struct job_spec *spec, struct error *error);

/* Numbers the workers' ports from `first_port`, with the store on the first of them. Unless that
 * port `is_explicit`, a job on one node moves to free ports if another job has these. */
bool nodes_assign_ports(struct job_spec *spec, int first_port, bool is_explicit,
                        struct error *error);

/* Nodes that join at --master. */

/* From that option, or from a cluster's list of endpoints. */
bool nodes_have_master(const struct job_spec *spec, const struct options *options);

/* Reads --master, if that is given, and the elastic options. */
bool nodes_read_master(struct job_spec *spec, const struct options *options, struct error *error);

/* Fills in the nodes of a job that lists none: a single node, or --nnodes of them. */
bool nodes_read_unlisted(struct job_spec *spec, const struct options *options, struct error *error);
