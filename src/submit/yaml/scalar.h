/* The types of YAML 1.1's scalars, as PyYAML resolves them. */
#pragma once

#include "base/value.h"

enum {
    MAX_INTEGER_LENGTH = 256
};

/* Of a scalar that has no quotes and no tag. */
enum value_kind scalar_kind(const char *text);

/* Of a boolean, an integer or a float. */
double scalar_number(enum value_kind kind, const char *text);

/* An integer of up to MAX_INTEGER_LENGTH characters, exactly and in decimal. */
const char *scalar_decimal(struct arena *arena, const char *text);
