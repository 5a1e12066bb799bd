/* The Python stacks of other processes, read from their memory. Nothing is stopped, signalled or
 * injected, so a process may be blocked in C, hold the GIL, or be stopped. */
#pragma once

#include "base/json.h"
#include "observe/stacks/main_thread.h"

/* Describes the topmost Python process of a worker, as `longboat stacks --json` shows it.
 * `processes` are the pids of the worker's session, with its leader first. Thread-safe; may block
 * on a process that is stuck in the kernel, so callers use a thread. */
json_t *stacks_dump_worker(const pid_t *processes, int count);

/* The same for that process's main thread alone, and much cheaper. If its state is known, "main"
 * has `state`, an enum main_state; and the `id`, the text (`exception`) and the traceback (as
 * `threads`) of the exception that it is handling or has died of. */
json_t *stacks_dump_main_thread(const pid_t *processes, int count, struct source_location printed);

struct stack_sample {
    bool known;
    uint64_t position; /* a hash of the main thread's frames and their instructions */
    bool in_collective;
};

/* Takes about a millisecond, but may block as stacks_dump_worker() may. */
struct stack_sample stacks_sample(pid_t pid);

struct process_status {
    pid_t pid;
    pid_t parent;
    const char *name;
    char state;               /* the letter in /proc; 'X' if it is gone */
    const char *wait_channel; /* the kernel function that it sleeps in, or NULL */
};

struct python_process {
    int fd;
    bool is_python;      /* even if of a version that cannot be read */
    const char *problem; /* NULL if `interpreter` can be used */
    struct interpreter interpreter;
    struct remote_memory memory;
};

struct python_process *python_process_open(pid_t pid);
void python_process_close(struct python_process *process);

enum {
    STACKS_MAX_JSON_BYTES = 47 * 1024, /* leaves a kibibyte for the caller's own members */
};

/* All that was read of one process. */
struct process_dump {
    struct process_status status;
    bool is_python;
    bool spins_in_place;
    const char *problem;          /* why there is no stack, or NULL */
    struct thread_stack *threads; /* the main one first */
    int count;
    int total;               /* with those that were not read */
    struct main_thread main; /* MAIN_UNKNOWN unless it was asked for */
};

/* Leaves out as many frames, threads and children as it takes to stay within the size limit. */
json_t *process_dump_to_json(const struct process_dump *trainer,
                             const struct process_dump *children, int count);
