/* A process's state in /proc, and opening its memory to find Python there. */
#pragma once

#include "observe/stacks/interpreter.h"

#include <sys/types.h>

struct process_status {
    pid_t pid;
    pid_t parent;
    const char *name;
    char state;               /* the letter in /proc; 'X' if it is gone */
    const char *wait_channel; /* the kernel function that it sleeps in, or NULL */
};

/* The state is the first thread's, unless another stays uninterruptible for some milliseconds. */
struct process_status process_status_read(struct arena *arena, pid_t pid);

/* "running", "sleeping", "stopped", "uninterruptible" or "gone". */
const char *process_status_name(const struct process_status *status);

struct python_process {
    int fd;
    bool is_python;      /* even if of a version that cannot be read */
    const char *problem; /* NULL if `interpreter` can be used */
    struct interpreter interpreter;
    struct remote_memory memory;
};

struct python_process *python_process_open(pid_t pid);
void python_process_close(struct python_process *process);
