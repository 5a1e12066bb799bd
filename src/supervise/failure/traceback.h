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

/* The first exception of the chain that `last` ends. */
struct traceback traceback_root(const struct strlist *lines, struct traceback last);

/* Adds the innermost frame in the user's own code, and the innermost of all, to `excerpt`. */
void traceback_quote_frames(struct arena *arena, const struct strlist *lines,
                            struct traceback traceback, struct strlist *excerpt);
