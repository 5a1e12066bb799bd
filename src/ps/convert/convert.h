/* Converts checkpoints to NumPy arrays, and to and from Paddle's text layout. The output directory
 * appears atomically, and a table is read with one partition in memory at a time. */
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

/* The largest, of a row or of an element. */
size_t saved_record_size(const struct table_config *table);

/* Writes a directory for the table, with an .npy file for each column. */
bool npy_export(const struct manifest *manifest, const struct saved_table *table,
                const struct convert_output *output, struct error *error);

/* Paddle's layout has a directory for each table, with a file for each shard or server. This writes
 * the table as `servers` of Paddle's would have saved it. */
bool paddle_export(const struct manifest *manifest, const struct saved_table *table, int servers,
                   const struct convert_output *output, struct error *error);

/* Makes a checkpoint of the tables of `config` that `table` covers. */
bool paddle_import(const struct ps_config *config, int table, const char *source,
                   const struct convert_output *output, struct error *error);
