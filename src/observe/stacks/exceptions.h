/* Reads an exception, with its class, message and traceback, from another CPython process. */
#pragma once

#include "base/strlist.h"
#include "observe/stacks/interpreter.h"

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
