/* Ranges of numbers, as text. */
#pragma once

#include "base/alloc.h"

#include <stdbool.h>

/* Reads "LOW", `separator`, "HIGH", or one number for both, where min <= low <= high <= max. */
bool range_parse(const char *text, char separator, int min, int max, int *low, int *high);

/* Puts a list such as "7,2-3,4" in order and joins its ranges: "2-4,7". Drops what is no range. */
const char *ranges_normalize(struct arena *arena, const char *list);
