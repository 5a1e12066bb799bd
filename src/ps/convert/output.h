/* What the conversions share: a new directory that appears whole or not at all, and a walk over a
 * saved table with one part in memory at a time. */
#pragma once

#include "ps/checkpoint/manifest.h"

/* In the name of a directory that is still being written. */
#define UNFINISHED_SUFFIX ".unfinished-"

struct output {
    struct arena *arena;
    const char *path;
    const char *draft; /* write here */
};

/* Refuses a path that has anything in it. */
bool output_begin(struct output *output, struct arena *arena, const char *path,
                  struct error *error);
/* Puts the draft in place if `ok`, or else deletes it. */
bool output_end(const struct output *output, bool ok, struct error *error);

/* Makes a directory in the draft. NULL on failure. */
const char *output_dir(const struct output *output, const char *name, struct error *error);

/* The largest, of a row or of an element. */
size_t saved_record_size(const struct table_config *table);

struct table_visitor {
    bool (*rows)(void *context, const struct shard *shard, struct error *error);
    bool (*elements)(void *context, const struct dense_part *part, struct error *error);
    void *context;
};

bool saved_table_visit(const struct manifest *manifest, const struct saved_table *table,
                       struct table_visitor visitor, struct error *error);
