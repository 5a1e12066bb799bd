/* Reads a YAML 1.1 file, as PyYAML would, into a tree of base/value.h. Sizes are bounded, also
 * after aliases are expanded. Read typed values from the tree with base/fields.h. */
#pragma once

#include "base/fields.h"

enum {
    MAX_YAML_BYTES = 1 << 20,
    MAX_YAML_DEPTH = 64,
    MAX_YAML_VALUES = 100 * 1000,       /* keys too, with every alias written out */
    MAX_YAML_EXPANDED_BYTES = 16 << 20, /* bytes of their texts and paths, likewise */
};

/* The root is a map, which is empty if the file is. Dates stay strings. */
bool document_read(struct arena *arena, const char *path, const struct value **root,
                   struct error *error);
bool document_parse(struct arena *arena, const char *name, const char *bytes, size_t length,
                    const struct value **root, struct error *error);

/* Appends the items of a list, or the words of a string as a shell would split it. */
void field_words(struct fields *fields, const char *name, struct strlist *words);

/* JSON has no infinity and no NaN, so those become Python's text for them. */
json_t *value_json(const struct value *value);
