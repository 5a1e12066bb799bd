/* YAML values as PaddleRec sees them: with the types that PyYAML gives YAML 1.1's scalars, and
 * printed as Python would, which is how they are exported to the environment. */
#pragma once

#include "base/value.h"

enum {
    MAX_INTEGER_LENGTH = 256
};

/* Of a scalar that has no quotes and no tag. */
enum value_kind scalar_kind(const char *text);
/* Of a boolean, an integer or a float. */
double scalar_number(enum value_kind kind, const char *text);

/* Python's str() of what PyYAML would load. */
const char *value_python_text(struct arena *arena, const struct value *value);
