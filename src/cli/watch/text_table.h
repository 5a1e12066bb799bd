/* Text in columns. A column in which every cell is empty is left out. */
#pragma once

#include "base/buffer.h"
#include "base/strlist.h"

struct text_table {
    struct arena *arena;
    struct strlist headings;
    struct strlist cells;
};

/* `headings` are separated by "|". One that starts with ">" is aligned to the right. */
struct text_table text_table_new(struct arena *arena, const char *headings);
/* Cells come row by row, and must be safe to print. It keeps the pointer. */
void text_table_add(struct text_table *table, const char *cell);
/* Writes nothing if there is no row, and leaves a blank line after other text. The last column is
 * wrapped to stay within `width`. */
void text_table_write(const struct text_table *table, struct buffer *out, int width);

/* Writes `text` on a line that has reached column `indent`, and indents its further lines to that.
 */
void write_wrapped(struct buffer *out, const char *text, int indent, int width);

/* Of standard output, if that is a terminal; else 100 columns and no limit on rows. */
int screen_width(void);
int screen_height(void);
