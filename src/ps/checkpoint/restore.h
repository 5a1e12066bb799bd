/* Loads one partition of a saved table, however the table was partitioned when it was saved. After
 * a failure, the table that was loaded into must be discarded. */
#pragma once

#include "ps/checkpoint/manifest.h"

/* NULL, with the reason, unless the checkpoint has a table whose rows can be this one's. */
const struct saved_table *restore_find(const struct manifest *manifest,
                                       const struct table_config *table, struct error *error);

/* Saved rows replace any that the table has. */
bool restore_rows(const struct manifest *manifest, const struct saved_table *saved,
                  struct partition partition, struct sparse_table *sparse, struct error *error);

/* Initialises `dense`, unless the saved table had no values. */
bool restore_elements(const struct manifest *manifest, const struct saved_table *saved,
                      const struct table_config *table, struct partition partition,
                      struct dense_table *dense, struct error *error);
