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
/* Cells come row by row, and must be fit for a terminal. */
void text_table_add(struct text_table *table, const char *format, ...) PRINTF_LIKE(2);
/* Writes nothing if there is no row, and leaves a blank line after other text. The last column is
 * wrapped to stay within `width`. */
void text_table_write(const struct text_table *table, struct buffer *out, int width);

/* Writes `text` from column `indent`, where the line stands already, and wraps it to there. */
void write_wrapped(struct buffer *out, const char *text, int indent, int width);

/* Of standard output, if that is a terminal; else 100 columns and no limit on rows. */
int screen_width(void);
int screen_height(void);
