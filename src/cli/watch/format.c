#include "cli/watch/format.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/range.h"
#include "base/signals.h"

#include <limits.h>
#include <math.h>
#include <signal.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum {
    COLUMN_GAP = 2,
    DEFAULT_WIDTH = 100,
    MIN_WRAP_WIDTH = 24,
};

const char *format_duration(struct arena *arena, double seconds)
{
    if (!(seconds >= 0))
        return "";
    seconds = fmin(seconds, 1e9);
    if (seconds < 9.95)
        return arena_printf(arena, "%.*f s", seconds < 0.995 ? 2 : 1, seconds);
    long whole = lround(seconds);
    if (whole < 60)
        return arena_printf(arena, "%ld s", whole);
    if (whole < 3600)
        return arena_printf(arena, "%ldm %02lds", whole / 60, whole % 60);
    if (whole < 86400)
        return arena_printf(arena, "%ldh %02ldm", whole / 3600, whole / 60 % 60);
    return arena_printf(arena, "%ldd %02ldh", whole / 86400, whole / 3600 % 24);
}

const char *format_time(struct arena *arena, double time)
{
    if (!(time >= 0))
        return "";
    char text[32];
    struct tm then, now;
    localtime_r(&(time_t){(time_t)fmin(time, 1e11)}, &then);
    localtime_r(&(time_t){(time_t)clock_wall()}, &now);
    if (then.tm_year != now.tm_year)
        strftime(text, sizeof text, "%F", &then);
    else if (then.tm_yday != now.tm_yday)
        strftime(text, sizeof text, "%b %d %R", &then);
    else
        strftime(text, sizeof text, "%T", &then);
    return arena_strdup(arena, text);
}

const char *format_bytes(struct arena *arena, double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB"};
    if (!(bytes >= 0))
        return "";
    size_t unit = 0;
    bytes = fmin(bytes, 1e18);
    for (; bytes >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        bytes /= 1024;
    return arena_printf(arena, "%.*f %s", unit > 0 && bytes < 99.95, bytes, units[unit]);
}

const char *format_si(struct arena *arena, double amount)
{
    static const char *const units[] = {"", " k", " M", " G", " T"};
    if (!(amount >= 0))
        return "";
    size_t unit = 0;
    amount = fmin(amount, 1e18);
    for (; amount >= 999.5 && unit + 1 < COUNT_OF(units); unit++)
        amount /= 1000;
    int decimals = amount == 0 || amount >= 99.95 ? 0 : amount >= 9.995 ? 1 : 2;
    return arena_printf(arena, "%.*f%s", decimals, amount, units[unit]);
}

const char *format_outcome(struct arena *arena, const char *outcome, int status)
{
    static const char *const phrases[][2] = {
        {"fatal_status", "failed"},       {"start_failed", "could not start"},
        {"timed_out", "timed out"},       {"port_blocked", "port blocked"},
        {"unkillable", "left survivors"},
    };
    if (text_equal(outcome, "signalled") && status > STATUS_SIGNAL_BASE &&
        status < STATUS_SIGNAL_BASE + NSIG)
        return arena_printf(arena, "stopped (%s)", signal_name(status - STATUS_SIGNAL_BASE));
    for (size_t i = 0; i < COUNT_OF(phrases); i++)
        if (text_equal(outcome, phrases[i][0]))
            outcome = phrases[i][1];
    outcome = text_printable_line(arena, outcome);
    return status ? arena_printf(arena, "%s (%d)", outcome, status) : outcome;
}

const char *format_ranks(struct arena *arena, const struct strlist *ranks)
{
    const char *list = ranges_normalize(arena, strlist_join(arena, ranks, ","));
    return arena_printf(arena, "rank%s %s", strpbrk(list, ",-") ? "s" : "", list);
}

void print_json_line(json_t *json)
{
    /* Thirteen digits give a time to the millisecond. */
    json_dumpf(json, stdout, JSON_COMPACT | JSON_ENSURE_ASCII | JSON_REAL_PRECISION(13));
    putchar('\n');
    json_decref(json);
}

struct text_table text_table_new(struct arena *arena, const char *headings)
{
    return (struct text_table){.arena = arena, .headings = strlist_split(arena, headings, '|')};
}

void text_table_add_cells(struct text_table *table, const char *const *cells)
{
    for (; *cells; cells++)
        strlist_add(table->arena, &table->cells, *cells);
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
