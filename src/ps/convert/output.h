/* What the conversions share: an output directory that appears atomically, and a walk over a saved
 * table with one partition in memory at a time. */
#pragma once

#include "ps/checkpoint/manifest.h"

/* In the name of a directory that is still being written. */
#define UNFINISHED_SUFFIX ".unfinished-"

struct convert_output {
    struct arena *arena;
    const char *path;
    const char *temporary_dir; /* write here */
};

/* Refuses a path that has anything in it. */
bool output_begin(struct convert_output *output, struct arena *arena, const char *path,
                  struct error *error);
/* Renames the temporary directory into place if `ok`, or else deletes it. */
bool output_end(const struct convert_output *output, bool ok, struct error *error);

/* Makes a directory within the temporary one. NULL on failure. */
const char *output_dir(const struct convert_output *output, const char *name, struct error *error);

/* The largest, of a row or of an element. */
size_t saved_record_size(const struct table_config *table);

struct table_visitor {
    bool (*rows)(void *context, const struct sparse_table *sparse, struct error *error);
    bool (*elements)(void *context, const struct dense_table *part, struct error *error);
    void *context;
};

bool saved_table_visit(const struct manifest *manifest, const struct saved_table *table,
                       struct table_visitor visitor, struct error *error);
