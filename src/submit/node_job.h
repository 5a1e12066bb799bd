/* job.json: what every node of a submitted job is to run. It travels as a file, so no user's text
 * has to survive a shell, a batch script or a manifest. */
#pragma once

#include "base/env.h"
#include "base/error.h"
#include "base/json.h"

#include <signal.h>

/* The job files. Only the job's owner may read them. */
#define JOB_FILE "job.json"
#define TOKEN_FILE "token"
#define CONFIG_FILE "config.json" /* optional; workers find it in LONGBOAT_CONFIG */

/* The exit status of a job that was stopped. */
#define STATUS_STOPPED (STATUS_SIGNAL_BASE + SIGTERM)

/* How many nodes a job has, and what runs on each. A count of 0 has not been given. */
struct topology {
    int nodes;
    int min_nodes;     /* below `nodes` in an elastic job */
    const char *sizes; /* the only ones that it may have, such as "2,4,8"; or NULL */
    /* Of a parameter-server job, over all nodes. Without them the launcher's options decide. */
    int servers, trainers;
    int workers;      /* of a collective job, on each node; likewise */
    bool roles_apart; /* a node for each server, and then one for each trainer */
};

struct node_roles {
    int servers, trainers;
};

/* Spreads the servers and trainers evenly over the nodes. */
struct node_roles topology_node_roles(const struct topology *topology, int node);

struct node_job {
    const char *id;
    const char *command;     /* "run", "torchrun" or "deepspeed" */
    struct strlist options;  /* each as one word, and none that a node's assignment gives */
    struct strlist operands; /* the script and its arguments */
    bool lists_nodes;        /* as with --ips, so that the launchers have no coordinator */
    bool uses_etcd;          /* so that any node may coordinate */
    struct topology topology;
    bool replaces_nodes; /* the back end starts a lost or stopped node again */

    struct env variables;
    const char *directory; /* to work in; NULL for the one that the node is started in */
    const char *python;    /* or NULL */
    const char *setup;     /* shell commands that run before the launcher, or NULL */
};

static inline bool node_job_first_node_coordinates(const struct node_job *job)
{
    return !job->lists_nodes && !job->uses_etcd;
}

/* What differs from node to node. */
struct node_assignment {
    int index;
    const char *master;  /* "HOST:PORT" of node 0; a job of one node needs none */
    const char *address; /* for the others to use, or NULL */
    int max_nodes;       /* if an elastic job was given fewer than it asked for; else 0 */
};

/* Has a node's options that may hold a secret, as shell words, since any user can read a command's
 * arguments. It is not LONGBOAT_OPTIONS, which the job's `setup` may set. */
#define SECRET_OPTIONS_VARIABLE "LONGBOAT_SECRET_OPTIONS"
/* Has the submitter's LONGBOAT_OPTIONS, which win over the node's own. */
#define SUBMITTED_OPTIONS_VARIABLE "LONGBOAT_SUBMITTED_OPTIONS"
/* The command of --on-event often holds a webhook's address. */
bool option_word_is_secret(const char *word);

/* The variables through which a launcher would override its assignment. Ends with NULL. */
extern const char *const assignment_variables[];

bool is_launcher_command(const char *command);
/* The name of that command's option for the number of workers on a node. */
const char *worker_count_option(const char *command);

json_t *node_job_to_json(const struct node_job *job);
bool node_job_parse(struct arena *arena, const char *text, struct node_job *job,
                    struct error *error);
/* From the job files in `dir`. */
bool node_job_read(struct arena *arena, const char *dir, struct node_job *job, struct error *error);

/* The arguments that follow `longboat` on that node. */
struct strlist node_job_argv(struct arena *arena, const struct node_job *job,
                             struct node_assignment assignment);
