/* A table as an entry of opt_info's "tables". Manifests describe their tables in the same way. */
#pragma once

#include "base/fields.h"
#include "ps/config/config.h"

/* Reads or writes it. When reading, a table that names no seed gets `seed` plus its id. */
void table_fields(struct fields *fields, struct table_config *table, uint64_t seed);

/* Such as "a sparse table of 16 weights under adagrad". */
const char *table_summary(struct arena *arena, const struct table_config *table);
