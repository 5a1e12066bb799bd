/* Whether a Python process's main thread still runs its script, and if not, why. */
#pragma once

#include "observe/stacks/exceptions.h"
#include "observe/stacks/process.h"
#include "observe/stacks/stacks.h"

struct main_thread {
    enum main_state state;
    struct exception exception; /* if it is unwinding or has died */
};

/* `thread` is the main one's address, or 0 if none is left, and `read` is its stack. It reads
 * source files, and so may block. */
struct main_thread main_thread_read(const struct interpreter *python, struct arena *arena,
                                    pid_t pid, uint64_t thread, const struct thread_stack *read,
                                    struct source_location printed);
