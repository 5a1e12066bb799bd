/* YAML values as Python prints them, which is how PaddleRec exports them to the environment. */
#pragma once

#include "base/value.h"

/* Python's str() of what PyYAML would load. */
const char *value_python_text(struct arena *arena, const struct value *value);
