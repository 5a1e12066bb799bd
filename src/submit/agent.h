/* The node agent: the parent of a submitted job's launcher, on each node and under every back end.
 *
 * It starts the launcher from the job files, passes signals on to it, cleans up after it and
 * reports its exit status, all on one event loop. The launcher is killed if its agent is. A back
 * end adds its own watchers to the loop, such as the ssh link or Slurm's heartbeats. */
#pragma once

#include "base/subprocess.h"
#include "submit/interrupts.h"
#include "submit/node_job.h"

struct agent {
    struct arena *arena;
    const char *job_dir; /* with the job files */
    const char *program; /* the `longboat` to run, or NULL for this one */
    struct node_assignment assignment;

    /* The launcher leads a session. Signals go to its process group, which has whatever the job's
     * `setup` runs, and the group is killed when the launcher exits. */
    bool new_session;
    /* The agent is a subreaper, and in the end kills all processes that the launcher has left. */
    bool kills_orphans;
    /* The launcher's pid and exit status go into `job_dir`, for node_dir_status() and
     * node_dir_signal(). The back end must hold the directory's lock. */
    bool records_status;

    /* Each is optional. */
    const int *signals; /* that it takes, in place of `agent_signals` */
    void *context;
    /* Runs in the launcher's process, before the job files are read. */
    bool (*prepare)(void *context, struct error *error);
    /* By default each signal is passed on. */
    signal_callback *on_signal;
    /* By default the launcher writes to the agent's own outputs. */
    void (*on_output)(void *context, int fd, const char *bytes, size_t length);
    /* By default agent_run() returns. */
    void (*on_exit)(void *context);

    /* The rest is the agent's to set. */
    uv_loop_t loop;
    struct signal_watcher *signal_watcher;
    struct subprocess *launcher; /* NULL before it starts, and from on_exit() on */
    int status;
    bool was_killed;
};

/* Those that an agent takes. Ends with 0. */
extern const int agent_signals[];

/* Makes the loop, and blocks the signals. */
bool agent_open(struct agent *agent, struct error *error);
bool agent_start_launcher(struct agent *agent, struct error *error);
/* Runs the loop until uv_stop(). */
void agent_run(struct agent *agent);
/* Free the back end's own watchers first. */
void agent_close(struct agent *agent);
/* All four in one. Returns the launcher's exit status. */
int agent_supervise(struct agent *agent);

/* Does nothing while there is no launcher. */
void agent_signal(const struct agent *agent, int signal);

/* Runs `function` in a daemon: a process that is no descendant of this one, with the same standard
 * streams. This process stays as its proxy, passes `agent_signals` on to it, and returns its exit
 * status. The daemon's `proxy_fd` becomes readable if the proxy is killed. */
int proxy_run(int (*function)(void *argument, int proxy_fd), void *argument);
/* Lets proxy_run() return `status` while the daemon goes on. */
void proxy_release(int proxy_fd, int status);
