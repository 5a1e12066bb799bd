/* The rendezvous options that all dialects share, and helpers for reading their own. */
#pragma once

#include "base/options.h"
#include "job/spec.h"

extern const struct option_group rdzv_options;

/* Reads --port-range. Call it first, since some of the ports in the spec depend on it. */
bool rdzv_read_port_range(struct job_spec *spec, const struct options *options,
                          struct error *error);

/* Reads "N", "MIN:MAX" or "auto". */
bool rdzv_read_node_count(struct job_spec *spec, const struct option_value *nodes,
                          struct error *error);

/* Fails on "user:password@", without repeating the text, to keep it out of logs. */
bool rdzv_reject_credentials(const struct option_value *value, struct error *error);

/* Reads "HOST:PORT", or "etcd://HOST:PORT,...". A `default_port` of -1 makes the port required. */
bool rdzv_read_endpoint(struct job_spec *spec, const struct option_value *value, int default_port,
                        struct error *error);
/* The same for a list that can only be etcd's. */
bool rdzv_read_etcd(struct job_spec *spec, const struct option_value *list, struct error *error);

/* Takes the address that the user gave, if any, and leaves the job's ranks to the coordinator. */
bool rdzv_use_assigned_ranks(struct job_spec *spec, const struct option_value *address,
                             struct error *error);

/* Reads the other options. A timeout that the dialect has set stays unless its option is given. */
bool rdzv_read_options(struct job_spec *spec, const struct options *options, struct error *error);
