/* Numbers, times, outcomes and tables as the watching commands print them. The first four functions
 * give an empty text for a value that is unknown: NAN, or negative. */
#pragma once

#include "base/buffer.h"
#include "base/json.h"
#include "base/text.h"

/* Such as "0.15 s", "42 s", "3m 05s", "2h 10m" and "3d 04h". */
const char *format_duration(struct arena *arena, double seconds);
/* Local time: "21:05:09" today, else "Dec 24 21:05". */
const char *format_time(struct arena *arena, double time);
/* Such as "1.2 GiB". */
const char *format_bytes(struct arena *arena, double bytes);
/* Three digits or so: "0.25", "12.5", "840", "1.20 M". */
const char *format_si(struct arena *arena, double amount);

/* How a job ended, from the outcome and status in its events. */
const char *format_outcome(struct arena *arena, const char *outcome, int status);
/* Such as "ranks 0-2,5", from their numbers in any order. */
const char *format_ranks(struct arena *arena, const struct strlist *ranks);

/* Prints it on one line, in ASCII, and frees it. */
void print_json_line(json_t *json);

/* Text in columns. A column in which every cell is empty is left out. */
struct text_table {
    struct arena *arena;
    struct strlist headings;
    struct strlist cells;
};

/* `headings` are separated by "|". One that starts with ">" is aligned to the right. */
struct text_table text_table_new(struct arena *arena, const char *headings);
/* Cells come row by row, and must be safe to print. It keeps the pointers. */
#define text_table_add(table, ...) text_table_add_cells(table, (const char *[]){__VA_ARGS__, NULL})
void text_table_add_cells(struct text_table *table, const char *const *cells);
/* Writes nothing if there is no row, and leaves a blank line after other text. The last column is
 * wrapped to stay within `width`. */
void text_table_write(const struct text_table *table, struct buffer *out, int width);

/* Writes `text` on a line that has reached column `indent`, and wraps it to that column. */
void write_wrapped(struct buffer *out, const char *text, int indent, int width);

/* Of standard output, if that is a terminal; else 100 columns and no limit on rows. */
int screen_width(void);
int screen_height(void);
