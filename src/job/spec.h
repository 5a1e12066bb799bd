/* The job spec: what the command line asked for, in terms that do not depend on its dialect
 * (Paddle's or torchrun's). From a command line to a worker's environment:
 *
 *     options_parse()                    the words, checked against the dialect's option table
 *     paddle_read() or torchrun_read()   the options and the environment -> struct job_spec
 *     generation_open(), rendezvous      for each start: nodes, ranks, ports -> struct generation
 *     plan_make()                        calls `spec->dialect` -> each worker's variables and logs
 *
 * The dry run in cli/launch.c goes through these steps without starting anything. */
#pragma once

#include "base/bitset.h"
#include "base/clock.h"
#include "base/env.h"
#include "base/ports.h"
#include "job/rdzv_config.h"
#include "job/restarts.h"
#include "job/roles.h"

/* On one node. */
#define MAX_WORKERS 4096

struct plan;
struct worker_plan;

/* The launcher that is being imitated, as functions that fill in each attempt's plan. */
struct dialect {
    const char *name;
    /* Sets the variables that all of this node's workers share. Optional. */
    void (*plan_job)(struct plan *plan);
    /* Sets one worker's variables, and where its output goes. */
    void (*plan_worker)(struct plan *plan, struct worker_plan *worker);
    /* Creates what the dialect keeps beside the logs. Optional, and skipped in a dry run. */
    void (*write_files)(struct plan *plan);
};

struct worker_command {
    const char *path; /* of the program to execute */
    struct strlist argv;
    const char *script;          /* as the user named it */
    bool is_python;              /* known to be a Python that honours PYTHONPATH */
    struct strlist restart_args; /* added to `argv` once the job's workers have run */
};

/* The nodes that are known beforehand: all of them, or this one alone if the coordinator assigns
 * the ranks. */
struct known_nodes {
    struct strlist hosts;
    int self; /* this node's index in `hosts` */
    /* This node's ranks and the whole job's counts. If `ranks` is NULL, all nodes are alike. */
    const int *ranks;
    struct role_counts totals;
};

struct port_config {
    struct port_range range;
    bool restricted; /* by --port-range, which also replaces the dialect's default ports */
    /* "host:port" for each known rank, if the dialect has them. Port 0 asks for a free one. */
    struct strlist endpoints;
    bool endpoints_may_move; /* to free ports, if another job has them */
    const char *barrier;     /* the endpoint of Paddle's gloo barrier, or NULL */
    enum {
        STORE_ON_FREE_PORT,
        STORE_ON_FIXED_PORT,
        STORE_ON_FIRST_ENDPOINT,
    } store_source;
    int store_port;
    bool launcher_hosts_store; /* in place of rank 0 */
};

struct lifecycle_config {
    millis cause_timeout;    /* after a lost connection, for the worker that caused it to fail */
    millis exit_timeout;     /* for a worker that has raised; 0 for no limit */
    millis listen_timeout;   /* for the servers to listen; 0 if the trainers do not wait for that */
    millis helper_timeout;   /* for the helpers to exit once the trainers have */
    millis shutdown_timeout; /* from the stop signal to SIGKILL */
    millis kill_timeout;     /* for processes that outlast SIGKILL */
    millis stuck_timeout;    /* --stuck-timeout, or NEVER if that was not given */
    bool clients_wait;       /* for the servers themselves, so the trainers may start at once */
};

struct standby_config {
    bool enabled;
    bool with_cuda;
};

struct health_config {
    millis hang_warning; /* 0 for none */
    millis hang_timeout; /* 0 for none */
    millis startup_timeout;
    const char *check; /* a shell command, or NULL */
    millis check_timeout;
    int max_node_failures; /* 0 for no limit */
    bool checks_gpus;
    millis gpu_timeout;
};

struct event_command_config {
    const char *command; /* --on-event, or NULL. It may hold a secret. */
    millis timeout;
};

struct console_config {
    bool ranks_chosen; /* if not, the dialect decides which are shown */
    struct bitset ranks;
    bool rank_prefix;
    int stdin_rank; /* -1 for none */
    bool show_events;
    millis timeout;
    millis pager_timeout; /* replaces it for a pipe in an interactive session, as to `less` */
};

struct job_spec {
    struct arena *arena;
    const struct dialect *dialect;
    struct paddle_settings *paddle;       /* what only Paddle's dialects read, or NULL */
    struct torchrun_settings *torchrun;   /* likewise */
    struct deepspeed_settings *deepspeed; /* likewise */

    const char *job_id;     /* the dialect's id, which all nodes must have in order to meet */
    const char *job_name;   /* --name, or NULL */
    const char *pod;        /* six random letters for this launcher */
    const char *name;       /* the launcher's: its start time and the pod; names its directory */
    const char *host;       /* this machine's name */
    const char *submission; /* the id that `longboat submit` gave the job, or NULL */

    struct worker_command command;
    const char *pre_hook;       /* a shell command to run before each start, or NULL */
    struct env inherited;       /* the launcher's variables that workers get */
    int workers;                /* on this node, of all roles */
    struct role_counts helpers; /* those that are not trainers, such as servers */
    struct known_nodes nodes;
    struct rdzv_config rdzv;
    struct port_config ports;
    struct bitset *cpus; /* for each worker, or NULL when they are not bound */

    const char *log_dir;        /* NULL for none */
    bool log_names_collide;     /* with those of another launcher in the same directory */
    const char *temp_dir;       /* removed with the job */
    const char *checkpoint_dir; /* --state-dir as an absolute path, or NULL */
    struct strlist gpu_log;     /* the GPUs whose use is sampled */

    struct lifecycle_config lifecycle;
    struct restart_config restarts;
    struct standby_config standby;
    struct health_config health;
    struct event_command_config on_event;
    const char *metrics_endpoint; /* "[HOST:]PORT", or NULL */
    struct bitset stop_signals;   /* on top of those that always stop a job */
    struct console_config console;
    bool dry_run;
};

/* Generates the launcher's names, and sets the defaults of a job on one node. */
void spec_init(struct job_spec *spec, struct arena *arena, char *const *environment);

/* Both count the workers on this node. */
int spec_trainers(const struct job_spec *spec);
struct role_counts spec_own_roles(const struct job_spec *spec);
