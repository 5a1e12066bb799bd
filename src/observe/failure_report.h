/* The failure report that the user reads when an attempt has failed. */
#pragma once

#include "job/failure.h"

/* At most 15 lines, each with its newline. */
const char *failure_report(struct arena *arena, const struct failure *failure);

/* The gist of its first line, such as "rank 1 exited with status 3". */
const char *failure_headline(struct arena *arena, const struct failure *failure);
