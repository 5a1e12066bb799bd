/* Paddle's text layout: a directory for each table, with a file for each shard or server. */
#pragma once

#include "ps/convert/output.h"

/* As `servers` of Paddle's would have saved it. */
bool paddle_export(const struct manifest *manifest, const struct saved_table *table, int servers,
                   const struct convert_output *output, struct error *error);

/* Makes a checkpoint of the tables of `config` that `table` covers. */
bool paddle_import(const struct ps_config *config, int table, const char *source,
                   const struct convert_output *output, struct error *error);
