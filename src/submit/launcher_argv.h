/* The user's command line for a launcher, rewritten so that every node of a job can run it: the
 * options that differ from node to node are dropped, and node_job_argv() adds them again. */
#pragma once

#include "base/options.h"
#include "base/ports.h"
#include "submit/node_job.h"

struct launcher_argv {
    const char *command;
    struct options options;
};

/* `argv` starts with a launcher's command, and its options override `defaults`. Fills the job's
 * command, operands and kind of rendezvous, and its count of nodes if it has none. */
bool launcher_argv_parse(struct arena *arena, const struct strlist *argv,
                         const struct strlist *defaults, struct launcher_argv *launcher,
                         struct node_job *job, struct error *error);
/* The Python file that it runs, or NULL if that may be found in another way. */
const char *launcher_argv_python_file(const struct launcher_argv *launcher);
/* Makes one node of the topology's, with as many workers as they would have had together. */
void launcher_argv_merge_nodes(const struct launcher_argv *launcher, struct topology *topology);
/* Adds to the job's options, once it has its id and its topology. */
bool launcher_argv_to_job(const struct launcher_argv *launcher, struct node_job *job,
                          struct error *error);

/* The job's options, as its launchers will read them. */
struct options *launcher_options_of(struct arena *arena, const struct node_job *job);
/* Whether they, or the job's topology, give the number of workers on a node. */
bool launcher_has_worker_count(struct arena *arena, const struct node_job *job);
/* Its --port-range, which is zero if there is none. */
bool launcher_port_range(struct arena *arena, const struct node_job *job, struct port_range *range,
                         struct error *error);
