/* Finds out what a worker that is being stopped is doing: whether it is writing a checkpoint, and
 * where its processes are.
 *
 * The evidence for a checkpoint is a section that the worker has marked as saving, a framework's
 * save function in any thread's Python stack, or a checkpoint file that is open for writing. */
#pragma once

#include "observe/stacks/frames.h"
#include "supervise/attempt.h"

struct saving {
    enum {
        SAVING_NO,
        SAVING_UNKNOWN, /* a stack could not be read just now */
        SAVING_YES,
    } state;
    bool in_collective; /* the save waits for other ranks */
    uint64_t position;  /* of the thread that saves, as a hash */
    char evidence[128]; /* for messages */
};

/* Of a worker's whole session, since a child may do the saving. */
struct session_usage {
    millis cpu_time;
    long long written_bytes;
};

struct process_probe {
    struct process process;
    bool wants_stack;

    struct stack_sample stack;
    /* These two are only found out `before_signal`. */
    bool is_data_loader;
    bool uses_nccl;
};

struct worker_probe {
    int local_rank;
    pid_t session;
    struct process_probe *processes;
    int process_count;

    /* What to find out. */
    bool before_signal;
    bool wants_saving;
    millis reads_stacks_until; /* for `saving` */

    bool is_complete; /* worker_probe_run() has returned */
    struct saving saving;
    struct session_usage usage;
};

/* Fills in what is known without reading the worker. `tree` is as from attempt_processes(). */
void worker_probe_init(struct worker_probe *probe, struct arena *arena,
                       const struct attempt *attempt, const struct process_list *tree,
                       int local_rank);

/* Finds out the rest, in about a millisecond for each process. It reads the worker's memory, so it
 * can block, and must not run on the event loop. */
void worker_probe_run(struct worker_probe *probe);

/* Whether the save may still finish after a peer has died. */
static inline bool saving_is_independent(const struct saving *saving)
{
    return saving->state == SAVING_YES && !saving->in_collective;
}

/* The outermost frame that is a library's save function, or NULL. */
const struct stack_frame *saving_frame(struct stack stack);
bool saving_is_checkpoint_path(const char *path);
