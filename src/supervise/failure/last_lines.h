#pragma once

#include "base/strlist.h"

/* The lines of a worker's output as a person would have seen them: without colours, overwritten
 * progress bars, blank lines, control characters and PyTorch's "[rank3]: " prefix. */
struct strlist last_lines_of(struct arena *arena, const char *output);
