/* What every node of a submitted job is told. It travels as a file, so no user's text has to
 * survive a shell, a batch script or a manifest. docs/submitting.md has the format. */
#pragma once

#include "base/env.h"
#include "base/error.h"
#include "base/json.h"
#include "submit/topology.h"

/* In the directory that `longboat node` is given. Only the job's owner may read them. */
#define JOB_FILE "job.json"
#define TOKEN_FILE "token"
#define CONFIG_FILE "config.json" /* optional; workers find it in LONGBOAT_CONFIG */

struct node_job {
    const char *id;
    const char *command;     /* "run" or "torchrun" */
    struct strlist options;  /* each as one word, and none that a seat gives */
    struct strlist operands; /* the script and its arguments */
    bool lists_nodes;        /* as --ips does, so that a seat adds nothing */
    bool uses_etcd;          /* through etcd */
    struct topology topology;
    bool replaces_nodes; /* the back end starts a lost or stopped node again */

    struct env variables;
    const char *directory; /* to work in; NULL for the one that the node is started in */
    const char *python;    /* or NULL */
    const char *setup;     /* shell commands that come before the launcher, or NULL */
};

/* One node's place in the job. */
struct node_assignment {
    int index;
    const char *master;  /* "HOST:PORT" of node 0; a job of one node needs none */
    const char *address; /* for the others to use, or NULL */
    int most_nodes;      /* if an elastic job was given fewer than it asked for; else 0 */
};

json_t *node_job_describe(const struct node_job *job);
bool node_job_parse(struct arena *arena, const char *text, struct node_job *job,
                    struct error *error);
/* From the papers in `dir`. */
bool node_job_read(struct arena *arena, const char *dir, struct node_job *job, struct error *error);

/* The words that follow `longboat` on that node. */
struct strlist node_job_line(struct arena *arena, const struct node_job *job,
                             struct node_assignment seat);
