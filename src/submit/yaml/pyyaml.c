#include "submit/yaml/pyyaml.h"

#include "base/buffer.h"
#include "base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Resolving scalars */

#define DIGITS "0123456789"

static const char *const nulls[] = {"", "~", "null", "Null", "NULL", NULL};
static const char *const true_words[] = {"yes",  "Yes", "YES", "true", "True",
                                         "TRUE", "on",  "On",  "ON",   NULL};
static const char *const false_words[] = {"no",    "No",  "NO",  "false", "False",
                                          "FALSE", "off", "Off", "OFF",   NULL};
static const char *const infinities[] = {".inf", ".Inf", ".INF", NULL};
static const char *const nans[] = {".nan", ".NaN", ".NAN", NULL};

static const char *skip_sign(const char *text)
{
    return text + (*text == '-' || *text == '+');
}

static const char *skip_digits(const char *at)
{
    return at + strspn(at, DIGITS "_");
}

static bool consists_of(const char *text, const char *characters)
{
    return *text && !text[strspn(text, characters)];
}

/* The ":30:15" of a number in base 60. */
static const char *skip_sixtieths(const char *at)
{
    while (at[0] == ':' && isdigit((unsigned char)at[1]))
        at += at[1] <= '5' && isdigit((unsigned char)at[2]) ? 3 : 2;
    return at;
}

static bool is_integer(const char *text)
{
    const char *at = skip_sign(text);
    if (text_starts(at, "0b"))
        return consists_of(at + 2, "01_");
    if (text_starts(at, "0x"))
        return consists_of(at + 2, DIGITS "abcdefABCDEF_");
    if (*at == '0')
        return consists_of(at, "01234567_");
    return isdigit((unsigned char)*at) && !*skip_sixtieths(skip_digits(at));
}

static bool is_exponent_or_nothing(const char *at)
{
    return !*at ||
           (strchr("eE", *at) && skip_sign(at + 1) == at + 2 && consists_of(at + 2, DIGITS));
}

static bool is_float(const char *text)
{
    const char *at = skip_sign(text);
    if (text_is_among(at, infinities) || text_is_among(text, nans))
        return true;
    if (*text == '.')
        return isdigit((unsigned char)text[1]) && is_exponent_or_nothing(skip_digits(text + 1));
    if (!isdigit((unsigned char)*at))
        return false;
    at = skip_digits(at);
    if (*at == '.')
        return is_exponent_or_nothing(skip_digits(at + 1));
    at = skip_sixtieths(at);
    return *at == '.' && !*skip_digits(at + 1);
}

enum value_kind scalar_kind(const char *text)
{
    if (text_is_among(text, nulls))
        return VALUE_NULL;
    if (text_is_among(text, true_words) || text_is_among(text, false_words))
        return VALUE_BOOLEAN;
    if (is_float(text))
        return VALUE_FLOAT;
    return is_integer(text) ? VALUE_INTEGER : VALUE_STRING;
}

static char *bare_digits(struct arena *arena, const char *text)
{
    char *bare = arena_alloc(arena, strlen(text) + 1, 1), *end = bare;
    for (const char *at = skip_sign(text); *at; at++)
        if (*at != '_')
            *end++ = *at;
    return bare;
}

/* `digits` holds a decimal number, one digit in each byte, the lowest first. */
static void multiply_and_add(struct buffer *digits, int factor, int carry)
{
    for (size_t i = 0; i < digits->length || carry > 0; i++) {
        if (i == digits->length)
            *buffer_extend(digits, 1) = 0;
        carry += digits->data[i] * factor;
        digits->data[i] = (char)(carry % 10);
        carry /= 10;
    }
}

/* An integer of up to MAX_INTEGER_LENGTH characters, exactly and in decimal. */
static const char *scalar_decimal(struct arena *arena, const char *text)
{
    char *at = bare_digits(arena, text);
    int base = text_starts(at, "0b") ? 2 : text_starts(at, "0x") ? 16 : *at == '0' ? 8 : 10;
    struct buffer digits = {0}, decimal = {0};
    for (at += base == 2 || base == 16 ? 2 : 0; *at && *at != ':'; at++)
        multiply_and_add(&digits, base, (int)strtol((char[]){*at, '\0'}, NULL, 16));
    while (*at == ':')
        multiply_and_add(&digits, 60, (int)strtol(at + 1, &at, 10));

    buffer_add(&decimal, digits.length == 0 ? "0" : *text == '-' ? "-" : "");
    for (size_t i = digits.length; i > 0; i--)
        *buffer_extend(&decimal, 1) = (char)('0' + digits.data[i - 1]);
    buffer_free(&digits);
    return buffer_finish(&decimal, arena);
}

/* Sixtieths are added up from the last, which rounds as PyYAML does. */
static double float_magnitude(char *bare)
{
    if (text_is_among(bare, infinities))
        return INFINITY;
    if (text_is_among(bare, nans))
        return NAN;
    double sum = 0, weight = 1;
    for (char *colon; (colon = strrchr(bare, ':')); *colon = '\0') {
        sum += strtod(colon + 1, NULL) * weight;
        weight *= 60;
    }
    return sum + strtod(bare, NULL) * weight;
}

double scalar_number(enum value_kind kind, const char *text)
{
    if (kind == VALUE_BOOLEAN)
        return text_is_among(text, true_words);
    struct arena arena = {0};
    double number = kind == VALUE_INTEGER
                        ? strtod(scalar_decimal(&arena, text), NULL)
                        : float_magnitude(bare_digits(&arena, text)) * (*text == '-' ? -1 : 1);
    arena_free(&arena);
    return number;
}

/* Python's str() and repr() */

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
