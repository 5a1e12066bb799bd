/* Starts a process with clone(CLONE_VM | CLONE_VFORK), which costs the same however large the
 * launcher is, and reports a failed exec at once, so that it is never taken for a crash.
 *
 * The process leads a session of its own, blocks no signal, and is killed if the calling thread
 * dies. */
#pragma once

#include "job/plan.h"
#include "supervise/supervisor_state.h"

struct spawn_request {
    const char *path;
    const char *const *argv;
    const char *const *envp;
    int fds[3];               /* its standard input, output and error */
    const int *inherited_fds; /* which it gets under their own numbers */
    int inherited_count;
    const struct bitset *cpus; /* or NULL */
    struct rlimit open_files;
};

/* Returns -1 with errno set if it could not be executed. */
pid_t spawn(const struct spawn_request *request);

struct worker_process {
    pid_t pid; /* -1, with errno set, if it could not be started */
    /* Our ends. That of standard error is -1 when it shares standard output's. */
    int outputs[CHANNEL_COUNT];
};

/* Runs the job's command, with pipes or pseudo-terminals for its output. */
struct worker_process spawn_worker(const struct supervisor_state *supervisor,
                                   const struct worker_plan *plan, const struct env *env,
                                   const int *inherited_fds, int inherited_count);
void worker_process_close_outputs(struct worker_process *process);
