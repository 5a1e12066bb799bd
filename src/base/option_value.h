/* Checking and converting one option's value. For the option parser alone. */
#pragma once

#include "base/options.h"

/* `source` is the flag or variable that gave `text`, for messages. */
bool option_value_set(struct arena *arena, struct option_value *value, const char *source,
                      const char *text, struct error *error);
