/* What the parameter-server jobs of Paddle's launchers share: the topology (how many workers each
 * role has, and where they listen), and the workers' environment. */
#pragma once

#include "job/paddle/common.h"
#include "job/plan.h"

/* Whether --run_mode, or any option that only such a job has, selects a parameter-server job. */
bool paddle_wants_ps(const struct options *options);

/* Give it an arena, add the roles in their order, read the nodes, and finish it. */
struct ps_topology {
    struct arena *arena;
    struct role_counts counts;
    struct strlist hosts;     /* those that the lists name, in order of appearance */
    struct strlist endpoints; /* by rank, as listed; "" for a worker that is only counted */
};

/* The options of one role or stage. If it has both a list and a count, they must agree. */
struct ps_role_options {
    const char *list_source;
    const char *list;  /* "host:port,host,..." or blank */
    int count;         /* -1 if it was not given */
    int default_count; /* if neither was */
};

struct ps_port_options {
    int first;   /* from which ports that were not given are numbered, or 0 for free ones */
    int barrier; /* of Paddle's gloo barrier, or 0 to choose it likewise */
    /* Whether these get Paddle's fixed default ports instead of free ones. */
    bool default_barrier;
    bool default_trainers;
};

struct ps_role_options ps_role_options(const struct options *options, const char *list_option,
                                       const char *count_option, int default_count);

bool ps_topology_add(struct ps_topology *topology, enum role role, struct ps_role_options given,
                     struct error *error);

/* The nodes are the listed hosts, or else loopback. `own_address` may be NULL. */
bool ps_topology_read_nodes(const struct ps_topology *topology, struct job_spec *spec,
                            const char *own_address, struct error *error);

/* Gives every worker an endpoint, and puts this node's workers into the spec. */
bool ps_topology_finish(const struct ps_topology *topology, struct job_spec *spec,
                        struct ps_port_options ports, struct error *error);

/* The endpoints of `count` workers of a role, from its `first` on, joined by commas. */
const char *ps_endpoints(struct plan *plan, enum role role, int first, int count);

void ps_plan_job(struct plan *plan);
void ps_plan_worker(struct plan *plan, struct worker_plan *worker);
/* Assigns the devices to the trainers, round-robin. */
void ps_set_trainer_device(const struct plan *plan, struct worker_plan *worker);
