/* A node of a parsed YAML file, with the file, line and path at which it was written. The parser is
 * in submit/yaml, so that the library does not link libyaml. Read typed values with fields.h. */
#pragma once

#include "base/error.h"

enum value_kind {
    VALUE_NULL,
    VALUE_BOOLEAN,
    VALUE_INTEGER,
    VALUE_FLOAT,
    VALUE_STRING,
    VALUE_LIST,
    VALUE_MAP,
};

struct value {
    enum value_kind kind;
    /* A scalar as it was typed, without its quotes: YAML 1.1 takes 2:4 for the number 124. */
    const char *text;
    double number; /* of a boolean, an integer or a float */

    /* Of a list or a map. A repeated key keeps its first position and its last value. */
    const struct value **items;
    int count;

    const char *key;               /* in its map, as it was typed; or NULL */
    const struct value *typed_key; /* the same as a scalar, which may be a number */
    const char *path;              /* such as "runner[1].class"; empty for the root */
    const char *file;
    int line;
};

static inline bool value_is_scalar(const struct value *value)
{
    return value->kind != VALUE_LIST && value->kind != VALUE_MAP;
}

/* NULL if `map` is NULL or not a map, if it lacks the key, or if the key's value is null. */
const struct value *value_get(const struct value *map, const char *key);

/* Sets an ERROR_INVALID of the form "FILE:LINE: PATH: ...". value_fail() is false, like fail(). */
void value_error(const struct value *value, struct error *error, const char *format, ...)
    PRINTF_LIKE(3);
#define value_fail(value, error, ...) (value_error((value), (error), __VA_ARGS__), false)
