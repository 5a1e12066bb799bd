/* A sparse row as a checkpoint stores it: its key, and then its values as they are in memory. In a
 * CTR row `embedx` is 1 if the embedx follows, and else 0. */
#pragma once

#include "ps/table/sparse_table.h"

struct row_record {
    packed_key key;
    float values[];
} __attribute__((may_alias));

/* Without and with an embedx. */
size_t record_min_size(const struct table_config *config);
size_t record_max_size(const struct table_config *config);

/* Returns the record's size. */
size_t record_pack(const struct sparse_table *sparse, const struct sparse_row *row,
                   struct row_record *record);

/* Inserts or overwrites the rows of the whole records in `bytes` whose keys are in `partition`, and
 * sets `*consumed` to their length. A full table evicts, if it may. */
bool records_unpack(struct sparse_table *sparse, struct partition partition, const char *bytes,
                    size_t length, size_t *consumed, struct error *error);
