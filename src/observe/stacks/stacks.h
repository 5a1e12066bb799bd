/* The Python stacks of other processes, read from their memory. Nothing is stopped, signalled or
 * injected, so a process may be blocked in C, hold the GIL, or be stopped. */
#pragma once

#include "base/json.h"
#include "observe/stacks/main_thread.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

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
