#pragma once

#include <stdbool.h>

/* Reads "LOW", `separator`, "HIGH", or one number for both, where min <= low <= high <= max. */
bool range_parse(const char *text, char separator, int min, int max, int *low, int *high);
