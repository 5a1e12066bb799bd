/* A YAML 1.1 file as a tree of values, each of which knows where it was written. */
#pragma once

#include "base/error.h"
#include "base/json.h"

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

    /* Of a list, or of a map: there a repeated key keeps its first place and its last value. */
    const struct value **items;
    int count;

    const char *key;               /* in its map, as it was typed; or NULL */
    const struct value *typed_key; /* the same as a scalar, which may be a number */
    const char *path;              /* such as "runner[1].class"; empty for the root */
    const char *file;
    int line;
};

enum {
    MAX_DOCUMENT = 1 << 20,
    DEEPEST_NESTING = 64,
    MAX_VALUES = 100 * 1000,  /* keys too, with every alias written out */
    MAX_EXPANSION = 16 << 20, /* bytes of their texts and paths, likewise */
};

/* The root is a map, which is empty if the file is. Dates stay strings. */
bool document_read(struct arena *arena, const char *path, const struct value **root,
                   struct error *error);
bool document_parse(struct arena *arena, const char *name, const char *bytes, size_t length,
                    const struct value **root, struct error *error);

/* NULL if `map` is NULL or no map, if it lacks the key, or if the key's value is null. */
const struct value *value_get(const struct value *map, const char *key);

/* Sets an error of the form "FILE:LINE: PATH: ...". */
void value_complain(const struct value *value, struct error *error, const char *format, ...)
    PRINTF_LIKE(3);
#define value_refuse(value, error, ...) (value_complain((value), (error), __VA_ARGS__), false)

/* What Python's str() makes of it. */
const char *value_python_text(struct arena *arena, const struct value *value);
/* JSON has no infinity and no NaN, so those become Python's text for them. */
json_t *value_json(const struct value *value);
