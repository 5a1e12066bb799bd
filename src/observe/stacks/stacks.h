/* The Python stacks of other processes, read from their memory. Nothing is stopped, signalled or
 * injected, so a process may be blocked in C, hold the GIL, or be stopped. */
#pragma once

#include "base/json.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum {
    STACKS_MAX_JSON_BYTES = 47 * 1024, /* leaves a kibibyte for the caller's own members */
};

/* Describes the topmost Python process of a worker, as docs/stacks.md shows. `processes` are the
 * pids of the worker's session, with its leader first. Thread-safe; may block on a process that is
 * stuck in the kernel, so callers use a thread. */
json_t *stacks_dump_worker(const pid_t *processes, int count);

enum main_state {
    MAIN_UNKNOWN, /* it is not Python, or cannot be read */
    MAIN_RUNNING,
    MAIN_HANDLING,  /* an exception that it may survive, or that a debugger has stopped at */
    MAIN_UNWINDING, /* an exception that nothing will catch, as in a `finally` block */
    MAIN_DIED,      /* of an uncaught exception */
    MAIN_EXITING,   /* it has ended, after printing an exception that its source treats as fatal */
    MAIN_ENDED,     /* with no sign of a failure; the status given to sys.exit() is kept nowhere */
};

/* The outermost frame of the traceback that a worker printed last, if `file` is not NULL. */
struct source_location {
    const char *file;
    int line;
};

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
