#include "observe/stacks/line_table.h"

#include <limits.h>
#include <stdbool.h>

/* Up to 3.9: pairs of steps, in bytes and in lines, from the start of one line to the next. */
static int64_t find_in_starts(const struct line_table *table, int64_t offset)
{
    int64_t line = table->first_line;
    for (size_t i = 0; i + 1 < table->length && (offset -= table->bytes[i]) >= 0; i += 2)
        line += (int8_t)table->bytes[i + 1];
    return line;
}

/* 3.10: pairs of a range's length, and the step to its line. */
static int64_t find_in_ranges(const struct line_table *table, int64_t offset)
{
    int64_t line = table->first_line;
    for (size_t i = 0; i + 1 < table->length; i += 2) {
        bool has_line = table->bytes[i + 1] != 0x80;
        line += has_line ? (int8_t)table->bytes[i + 1] : 0;
        if ((offset -= table->bytes[i]) < 0)
            return has_line ? line : 0;
    }
    return 0;
}

/* Six bits to a byte, the lowest first, with the sign in the lowest bit. */
static int64_t signed_varint(const struct line_table *table, size_t at)
{
    int64_t value = 0;
    for (int shift = 0; at < table->length && shift < 36; shift += 6, at++) {
        value |= (int64_t)(table->bytes[at] & 63) << shift;
        if (!(table->bytes[at] & 64))
            break;
    }
    return value & 1 ? -(value >> 1) : value >> 1;
}

/* From 3.11: entries of many forms. Only an entry's first byte has its top bit set. */
static int64_t find_in_locations(const struct line_table *table, int64_t offset)
{
    enum {
        SAME_LINE = 10, /* the next two forms step by one and two lines */
        NO_COLUMNS = 13,
        LONG_FORM = 14,
        NO_LOCATION = 15,
    };
    int64_t line = table->first_line;
    for (size_t i = 0; i < table->length; i++) {
        uint8_t head = table->bytes[i];
        if (!(head & 0x80))
            continue;
        int form = head >> 3 & 15;
        if (form == NO_COLUMNS || form == LONG_FORM)
            line += signed_varint(table, i + 1);
        else if (form > SAME_LINE && form < NO_COLUMNS)
            line += form - SAME_LINE;
        if ((offset -= 2 * ((head & 7) + 1)) < 0)
            return form == NO_LOCATION ? 0 : line;
    }
    return 0;
}

int line_table_find(const struct line_table *table, int64_t offset)
{
    int64_t line = offset < 0           ? table->first_line
                   : table->minor < 10  ? find_in_starts(table, offset)
                   : table->minor == 10 ? find_in_ranges(table, offset)
                                        : find_in_locations(table, offset);
    return line > 0 && line <= INT_MAX ? (int)line : 0;
}
