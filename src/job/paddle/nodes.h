/* Jobs whose nodes are listed beforehand, and so need no rendezvous. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

/* Fills `spec->nodes.hosts` from `list`, which the flag or variable `source` gave. */
bool nodes_read_list(struct job_spec *spec, const char *source, const char *list,
                     struct error *error);

/* Finds this node in the list: as `own_address` if that is not NULL, else by its addresses. */
bool nodes_find_self(struct job_spec *spec, const char *source, const char *own_address,
                     struct error *error);

/* The address of a job's only node: that of --host, or else the machine's own. */
bool nodes_own_address(struct job_spec *spec, const struct option_value *host, const char **address,
                       struct error *error);

bool nodes_on_paddle_cloud(const struct job_spec *spec);

/* Takes this node's place from PADDLE_TRAINER_ID, which is a node's rank on these clusters. */
bool nodes_read_rank(struct job_spec *spec, struct error *error);

/* Reads a port from the variable `name`, and leaves `port` alone if that is not set. */
bool nodes_read_port(const struct job_spec *spec, const char *name, int *port, struct error *error);

/* Numbers the workers' ports from `first_port`, with the store on the first of them. Unless the
 * user `chose` that port, a job on one node makes way for another that has it. */
bool nodes_assign_ports(struct job_spec *spec, int first_port, bool chose, struct error *error);
