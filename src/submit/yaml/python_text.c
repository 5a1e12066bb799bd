#include "submit/yaml/python_text.h"

#include "base/buffer.h"
#include "base/text.h"
#include "submit/yaml/scalar.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_DIGITS = 17,
    MIN_PLAIN_EXPONENT = -4,
    MAX_PLAIN_EXPONENT = 15,
};

/* The controls, separators, format marks and private characters, which repr() escapes. It also
 * escapes what Unicode has not assigned, which changes with Python's version. */
static const struct {
    unsigned first, last;
} unprintable[] = {
    {0x0, 0x1f},        {0x7f, 0xa0},        {0xad, 0xad},       {0x600, 0x605},
    {0x61c, 0x61c},     {0x6dd, 0x6dd},      {0x70f, 0x70f},     {0x890, 0x891},
    {0x8e2, 0x8e2},     {0x1680, 0x1680},    {0x180e, 0x180e},   {0x2000, 0x200f},
    {0x2028, 0x202f},   {0x205f, 0x206f},    {0x3000, 0x3000},   {0xe000, 0xf8ff},
    {0xfeff, 0xfeff},   {0xfff0, 0xfffb},    {0xfffe, 0xffff},   {0x110bd, 0x110bd},
    {0x110cd, 0x110cd}, {0x13430, 0x1343f},  {0x1bca0, 0x1bca3}, {0x1d173, 0x1d17a},
    {0xe0000, 0xe00ff}, {0xe01f0, 0x10ffff},
};

static bool is_printable(unsigned code)
{
    for (size_t i = 0; i < COUNT_OF(unprintable); i++)
        if (code >= unprintable[i].first && code <= unprintable[i].last)
            return false;
    return true;
}

static unsigned decode_utf8(const char *at, size_t length)
{
    unsigned code = (unsigned char)*at & (length == 1 ? 0xffU : 0x7fU >> length);
    for (size_t i = 1; i < length; i++)
        code = code << 6 | ((unsigned char)at[i] & 0x3fU);
    return code;
}

static void add_escape(struct buffer *out, unsigned code)
{
    if (code == '\t' || code == '\n' || code == '\r')
        buffer_add(out, code == '\t' ? "\\t" : code == '\n' ? "\\n" : "\\r");
    else if (code <= 0xff)
        buffer_printf(out, "\\x%02x", code);
    else if (code <= 0xffff)
        buffer_printf(out, "\\u%04x", code);
    else
        buffer_printf(out, "\\U%08x", code);
}

static void add_string(struct buffer *out, const char *text)
{
    char quote = strchr(text, '\'') && !strchr(text, '"') ? '"' : '\'';
    buffer_append(out, &quote, 1);
    for (size_t length; *text; text += length) {
        length = text_utf8_length(text) ? text_utf8_length(text) : 1;
        if (*text == quote || *text == '\\')
            buffer_add(out, "\\");
        if (is_printable(decode_utf8(text, length)))
            buffer_append(out, text, length);
        else
            add_escape(out, decode_utf8(text, length));
    }
    buffer_append(out, &quote, 1);
}

/* Writes the fewest digits that read back as `number`, as "%e" does, and returns how many follow
 * the point. At a power of two they can be one above the nearest. */
static int shortest_digits(double number, char *text, size_t size)
{
    for (int decimals = 0;; decimals++) {
        snprintf(text, size, "%.*e", decimals, number);
        if (strtod(text, NULL) == number || decimals == MAX_DIGITS - 1)
            return decimals;
        char *last = text + strcspn(text, "e") - 1;
        *last = (char)(*last + (*last < '9'));
        if (strtod(text, NULL) == number)
            return decimals;
    }
}

static void add_float(struct buffer *out, double number)
{
    if (!isfinite(number)) {
        buffer_add(out, isnan(number) ? "nan" : number < 0 ? "-inf" : "inf");
        return;
    }
    char text[32];
    int decimals = shortest_digits(number, text, sizeof text);
    int exponent = (int)strtol(text + strcspn(text, "e") + 1, NULL, 10);
    if (exponent < MIN_PLAIN_EXPONENT || exponent > MAX_PLAIN_EXPONENT)
        buffer_add(out, text);
    else
        buffer_printf(out, "%.*f", decimals > exponent ? decimals - exponent : 1, number);
}

static void add_repr(struct arena *arena, struct buffer *out, const struct value *value);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static void add_items(struct arena *arena, struct buffer *out, const struct value *value)
{
    bool is_map = value->kind == VALUE_MAP;
    buffer_add(out, is_map ? "{" : "[");
    for (int i = 0; i < value->count; i++) {
        buffer_add(out, i > 0 ? ", " : "");
        if (is_map) {
            add_repr(arena, out, value->items[i]->typed_key);
            buffer_add(out, ": ");
        }
        add_repr(arena, out, value->items[i]);
    }
    buffer_add(out, is_map ? "}" : "]");
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static void add_repr(struct arena *arena, struct buffer *out, const struct value *value)
{
    switch (value->kind) {
    case VALUE_NULL:
        buffer_add(out, "None");
        break;
    case VALUE_BOOLEAN:
        buffer_add(out, value->number != 0 ? "True" : "False");
        break;
    case VALUE_INTEGER:
        buffer_add(out, scalar_decimal(arena, value->text));
        break;
    case VALUE_FLOAT:
        add_float(out, value->number);
        break;
    case VALUE_STRING:
        add_string(out, value->text);
        break;
    case VALUE_LIST:
    case VALUE_MAP:
        add_items(arena, out, value);
        break;
    }
}

const char *value_python_text(struct arena *arena, const struct value *value)
{
    if (value->kind == VALUE_STRING)
        return value->text;
    struct buffer out = {0};
    add_repr(arena, &out, value);
    return buffer_finish(&out, arena);
}
