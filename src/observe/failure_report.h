#pragma once

#include "base/alloc.h"

#include <jansson.h>

/* An "attempt_failed" event in words: at most 15 lines, each with its newline. */
const char *failure_report(struct arena *arena, const json_t *event);
