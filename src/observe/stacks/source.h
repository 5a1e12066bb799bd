/* Whether Python source code will let an exception propagate: a conservative static analysis of its
 * `try` and `with` blocks, by indentation. No I/O.
 *
 * The bytecode would tell as much, but differs with each version. In doubt, the result is that the
 * program may survive. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

/* What a frame is doing about the exception. */
enum frame_role {
    FRAME_HANDLES,    /* it is in the `except` or `finally` block, or leaves a `with` block */
    FRAME_CALLS_EXIT, /* it is known to be leaving a `with` block */
    FRAME_IS_EXIT,    /* it is that block's `__exit__` */
    FRAME_HAS_CAUGHT, /* it has printed it; a handler must exit with an error, or return one */
    FRAME_IS_CALLER,  /* it is further out, and the exception has yet to reach it */
};

/* Whether the frame at `line` is certain to propagate the exception, or to exit with an error.
 * `types` names the exception's class and its bases, or is NULL for any Exception. */
bool source_propagates(const char *source, int line, enum frame_role role,
                       const struct strlist *types);
