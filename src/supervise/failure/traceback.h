/* Finding a Python exception in a worker's last lines. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

/* Positions in the list of lines. */
struct traceback {
    int first;     /* its header, or its first frame if the header is missing */
    int exception; /* the line that names the exception */
};

/* The last traceback that could have ended the process: not one from a thread or a destructor. */
bool traceback_find(const struct strlist *lines, struct traceback *found);

/* Whether the interpreter printed it on its way out, rather than a handler that logged it. */
bool traceback_looks_uncaught(const struct strlist *lines, struct traceback traceback);

/* Where the trouble began: the root of the chain, or what broke in one of Paddle's data loaders. */
struct traceback traceback_origin(const struct strlist *lines, struct traceback last);

/* Adds the innermost frame in the user's own code, and the innermost of all, to `excerpt`. */
void traceback_quote_frames(struct arena *arena, const struct strlist *lines,
                            struct traceback traceback, struct strlist *excerpt);
