/* Whether a Python process's main thread still runs its script, and if not, why. It reads the
 * thread's exception, with its class, message and traceback, from the process's memory. */
#pragma once

#include "base/strlist.h"
#include "observe/stacks/interpreter.h"

#include <sys/types.h>

struct python_exception {
    uint64_t address;     /* 0 if there is none */
    struct strlist types; /* the name of its class, and those of all its bases */
    const char *text;     /* such as "ValueError: bad shard", from its arguments that are strings */
    struct stack stack;   /* from where it was raised to the frame that it has reached */
    struct stack_frame handler; /* that last frame, at the line that it runs now */
};

/* The one for which `thread` is in an `except` or `finally` block, or in an `__exit__`. */
struct python_exception exception_being_handled(const struct interpreter *python,
                                                struct arena *arena, uint64_t thread);

/* sys.last_value, which the interpreter sets before it prints an uncaught exception. */
struct python_exception exception_left_uncaught(const struct interpreter *python,
                                                struct arena *arena);

enum main_state {
    MAIN_UNKNOWN, /* it is not Python, or cannot be read */
    MAIN_RUNNING,
    MAIN_HANDLING,  /* an exception that it may survive, or that a debugger has stopped at */
    MAIN_UNWINDING, /* an exception that nothing will catch, as in a `finally` block */
    MAIN_DIED,      /* of an uncaught exception */
    MAIN_EXITING,   /* it has ended, after printing an exception that its source treats as fatal */
    MAIN_ENDED,     /* with no sign of a failure; the status given to sys.exit() is kept nowhere */
};

/* `file` is NULL for none. */
struct source_location {
    const char *file;
    int line;
};

struct main_thread {
    enum main_state state;
    struct python_exception exception; /* if it is unwinding or has died */
};

/* `thread` is the main one's address, or 0 if none is left, and `read` is its stack. `printed`
 * is the outermost frame of the traceback that the worker printed last. It reads source files, and
 * so may block. */
struct main_thread main_thread_read(const struct interpreter *python, struct arena *arena,
                                    pid_t pid, uint64_t thread, const struct thread_stack *read,
                                    struct source_location printed);
