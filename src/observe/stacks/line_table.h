/* CPython's three formats for the table that leads from an instruction to its line. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct line_table {
    int minor; /* the version of Python */
    int first_line;
    const uint8_t *bytes;
    size_t length;
};

/* The line of the instruction `offset` bytes into the code, or 0 if it has none. */
int line_table_find(const struct line_table *table, int64_t offset);
