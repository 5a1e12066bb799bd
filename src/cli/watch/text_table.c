#include "cli/watch/text_table.h"

#include "base/text.h"

#include <limits.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
    COLUMN_GAP = 2,
    DEFAULT_WIDTH = 100,
    MIN_WRAP_WIDTH = 24,
};

struct text_table text_table_new(struct arena *arena, const char *headings)
{
    return (struct text_table){.arena = arena, .headings = strlist_split(arena, headings, '|')};
}

void text_table_add(struct text_table *table, const char *cell)
{
    strlist_add(table->arena, &table->cells, cell);
}

/* Chinese, Japanese and Korean letters, and emoji, take two columns. */
static int width_of_byte(unsigned char byte)
{
    if (byte >= 0x80 && byte < 0xc0)
        return 0;
    return (byte >= 0xe3 && byte <= 0xed) || byte >= 0xf0 ? 2 : 1;
}

/* The columns that `text` takes on a terminal. */
static int width_of(const char *text)
{
    int width = 0;
    for (; *text; text++)
        width += width_of_byte((unsigned char)*text);
    return width;
}

/* The bytes of as many words as fit, and of one at least. */
static size_t first_line_length(const char *text, int room)
{
    size_t length = 0, cut = 0;
    for (int width = 0; text[length] && (width <= room || !cut); length++) {
        cut = text[length] == ' ' ? length : cut;
        width += width_of_byte((unsigned char)text[length]);
        if (!text[length + 1] && width <= room)
            return length + 1;
    }
    return cut ? cut : length;
}

void write_wrapped(struct buffer *out, const char *text, int indent, int width)
{
    int room = width - indent > MIN_WRAP_WIDTH ? width - indent : MIN_WRAP_WIDTH;
    for (;;) {
        size_t length = first_line_length(text, room);
        buffer_append(out, text, length);
        text += length + strspn(text + length, " ");
        if (!*text)
            break;
        buffer_printf(out, "\n%*s", indent, "");
    }
    while (out->length > 0 && out->data[out->length - 1] == ' ')
        out->length--;
    buffer_add(out, "\n");
}

static const char *heading_of(const struct text_table *table, int column)
{
    const char *heading = table->headings.items[column];
    return heading + (*heading == '>');
}

/* 0 for a column that is left out. */
static int column_width(const struct text_table *table, int column)
{
    int width = 0;
    for (int i = column; i < table->cells.count; i += table->headings.count)
        if (width_of(table->cells.items[i]) > width)
            width = width_of(table->cells.items[i]);
    int heading = width_of(heading_of(table, column));
    return width > 0 && heading > width ? heading : width;
}

/* Row -1 is the headings. */
static void write_row(const struct text_table *table, int row, const int *widths,
                      struct buffer *out, int width)
{
    int columns = table->headings.count, at = 0;
    for (int column = 0; column < columns; column++) {
        const char *cell =
            row < 0 ? heading_of(table, column) : table->cells.items[row * columns + column];
        bool right = *table->headings.items[column] == '>';
        int padding = widths[column] - width_of(cell);
        if (widths[column] > 0 && column == columns - 1 && !right) {
            write_wrapped(out, cell, at, width);
            return;
        }
        if (widths[column] > 0) {
            buffer_printf(out, "%*s%s%*s", right ? padding : 0, "", cell,
                          COLUMN_GAP + (right ? 0 : padding), "");
            at += widths[column] + COLUMN_GAP;
        }
    }
    write_wrapped(out, "", 0, width);
}

void text_table_write(const struct text_table *table, struct buffer *out, int width)
{
    if (table->cells.count == 0)
        return;
    int columns = table->headings.count;
    int *widths = arena_alloc(table->arena, (size_t)columns, sizeof *widths);
    for (int column = 0; column < columns; column++)
        widths[column] = column_width(table, column);
    if (out->length > 0)
        buffer_add(out, "\n");
    for (int row = -1; row < table->cells.count / columns; row++)
        write_row(table, row, widths, out, width);
}

int screen_width(void)
{
    struct winsize size;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col
                                                                       : DEFAULT_WIDTH;
}

int screen_height(void)
{
    struct winsize size;
    return ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row ? size.ws_row : INT_MAX;
}
