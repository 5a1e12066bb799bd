/* A YAML 1.1 file as a tree of values, each of which knows where it was written. */
#pragma once

#include "base/fields.h"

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

/* Appends the items of a list, or the words of a string as a shell would split it. */
void field_words(struct fields *fields, const char *name, struct strlist *words);

/* Old names, until their last users have moved. */
#define value_complain value_error
#define value_refuse value_fail

/* What Python's str() makes of it. */
const char *value_python_text(struct arena *arena, const struct value *value);
/* JSON has no infinity and no NaN, so those become Python's text for them. */
json_t *value_json(const struct value *value);
