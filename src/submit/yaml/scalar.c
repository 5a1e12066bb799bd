#include "submit/yaml/scalar.h"

#include "base/buffer.h"
#include "base/text.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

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

const char *scalar_decimal(struct arena *arena, const char *text)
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
