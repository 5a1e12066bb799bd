/* One line of Paddle's text checkpoints, to and from a record. It does no I/O. */
#pragma once

#include "base/buffer.h"
#include "ps/table/dense_table.h"
#include "ps/table/record.h"

/* Both add a line. Numbers have as many digits as it takes to read back the same bits. */
void paddle_format_row(const struct table_config *table, const struct row_record *record,
                       struct buffer *text);
void paddle_format_element(const struct table_config *table, const struct dense_progress *progress,
                           const float *record, struct buffer *text);

/* Both return the record's size, or 0 with the reason. */
size_t paddle_parse_row(const struct table_config *table, const char *line,
                        struct row_record *record, struct error *error);
size_t paddle_parse_element(const struct table_config *table, const char *line, float *record,
                            struct dense_progress *progress, struct error *error);
