#include "base/text.h"

#include "base/buffer.h"

#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define BLANKS " \t\r\n"

enum {
    MAX_FILE_NAME_LENGTH = 128,
    MAX_SUGGESTION_LENGTH = 48,
};

bool text_equal(const char *a, const char *b)
{
    return a && b && strcmp(a, b) == 0;
}

bool text_starts(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends(const char *text, const char *suffix)
{
    size_t length = strlen(text);
    size_t suffix_length = strlen(suffix);
    return length >= suffix_length && strcmp(text + length - suffix_length, suffix) == 0;
}

bool text_is_blank(const char *text)
{
    return !text || text[strspn(text, BLANKS)] == '\0';
}

char *text_trim(char *text)
{
    text += strspn(text, BLANKS);
    size_t length = strlen(text);
    while (length > 0 && strchr(BLANKS, text[length - 1]))
        text[--length] = '\0';
    return text;
}

bool text_has_any(const char *text, const char *const *needles)
{
    for (; *needles; needles++)
        if (strcasestr(text, *needles))
            return true;
    return false;
}

bool text_starts_any(const char *text, const char *const *prefixes)
{
    for (; *prefixes; prefixes++)
        if (text_starts(text, *prefixes))
            return true;
    return false;
}

bool text_is_among(const char *text, const char *const *words)
{
    while (*words && !text_equal(text, *words))
        words++;
    return *words != NULL;
}

bool text_to_int(const char *text, int min, int max, int *number)
{
    char *end;
    errno = 0;
    long value = strtol(text, &end, 10);
    if (end == text || errno != 0 || !text_is_blank(end) || value < min || value > max)
        return false;
    *number = (int)value;
    return true;
}

size_t text_utf8_length(const char *text)
{
    static const unsigned smallest[] = {0, 0, 0x80, 0x800, 0x10000};
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;
    size_t length = bytes[0] < 0xe0 ? 2 : bytes[0] < 0xf0 ? 3 : 4;
    unsigned code = bytes[0] & (0x7fU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (bytes[i] & 0x3fU);
    }
    bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code < smallest[length] || code > 0x10ffff || surrogate ? 0 : length;
}

const char *text_as_utf8(struct arena *arena, const char *text)
{
    struct buffer clean = {0};
    const char *copied_to = text;
    for (const char *at = text; *at;) {
        size_t length = text_utf8_length(at);
        if (length == 0) {
            buffer_append(&clean, copied_to, (size_t)(at - copied_to));
            buffer_add(&clean, "\xef\xbf\xbd");
            copied_to = ++at;
        }
        at += length;
    }
    if (copied_to == text)
        return text;
    buffer_add(&clean, copied_to);
    return buffer_finish(&clean, arena);
}

const char *text_shell_quote(struct arena *arena, const char *text)
{
    bool plain = *text != '\0';
    for (const char *at = text; *at; at++)
        plain = plain && (isalnum((unsigned char)*at) || strchr("_-+=@%:,./", *at));
    if (plain)
        return text;
    struct buffer quoted = {0};
    buffer_add(&quoted, "'");
    for (const char *at = text; *at; at++) {
        if (*at == '\'')
            buffer_add(&quoted, "'\\''");
        else
            buffer_append(&quoted, at, 1);
    }
    buffer_add(&quoted, "'");
    return buffer_finish(&quoted, arena);
}

const char *text_as_file_name(struct arena *arena, const char *text)
{
    char *name = arena_strndup(arena, text, strnlen(text, MAX_FILE_NAME_LENGTH));
    for (char *slash = strchr(name, '/'); slash; slash = strchr(slash, '/'))
        *slash = '_';
    return name;
}

static size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

static bool alike(char a, char b)
{
    return tolower((unsigned char)a) == tolower((unsigned char)b) ||
           (strchr("-_", a) && strchr("-_", b));
}

/* Damerau-Levenshtein distance (optimal string alignment): a swap of neighbours is one edit. */
static size_t edit_distance(const char *a, size_t a_length, const char *b, size_t b_length)
{
    size_t cost[MAX_SUGGESTION_LENGTH + 1][MAX_SUGGESTION_LENGTH + 1] = {0};
    for (size_t i = 0; i <= a_length; i++) {
        for (size_t j = 0; j <= b_length; j++) {
            if (i == 0 || j == 0) {
                cost[i][j] = i + j;
                continue;
            }
            cost[i][j] = smaller(smaller(cost[i - 1][j], cost[i][j - 1]) + 1,
                                 cost[i - 1][j - 1] + !alike(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && alike(a[i - 1], b[j - 2]) && alike(a[i - 2], b[j - 1]))
                cost[i][j] = smaller(cost[i][j], cost[i - 2][j - 2] + 1);
        }
    }
    return cost[a_length][b_length];
}

void suggestion_consider(struct suggestion *best, const char *typed, const char *candidate)
{
    size_t typed_length = strlen(typed);
    size_t length = strlen(candidate);
    if (typed_length > MAX_SUGGESTION_LENGTH || length > MAX_SUGGESTION_LENGTH)
        return;
    size_t distance = edit_distance(typed, typed_length, candidate, length);
    /* A mistyped abbreviation, such as "nprocs", is close to the start of its word. */
    if (typed_length >= 4 && typed_length < length)
        distance =
            smaller(distance, edit_distance(typed, typed_length, candidate, typed_length) + 1);
    if (distance <= (typed_length + 2) / 3 && (!best->word || distance < best->distance))
        *best = (struct suggestion){.word = candidate, .distance = distance};
}

static bool is_control(const unsigned char *at)
{
    if (at[0] == 0xe2 && at[1] == 0x80) /* U+200E, U+200F, and U+2028 to U+202E */
        return at[2] == 0x8e || at[2] == 0x8f || (at[2] >= 0xa8 && at[2] <= 0xae);
    if (at[0] == 0xe2 && at[1] == 0x81) /* U+2066 to U+2069 */
        return at[2] >= 0xa6 && at[2] <= 0xa9;
    if (at[0] == 0xd8) /* U+061C */
        return at[1] == 0x9c;
    return at[0] < ' ' || at[0] == 0x7f || (at[0] == 0xc2 && at[1] < 0xa0);
}

bool utf8_is_printable(const char *text)
{
    return text_utf8_length(text) > 0 && !is_control((const unsigned char *)text);
}

char *text_printable_line(struct arena *arena, const char *text)
{
    struct buffer out = {0};
    for (size_t length; *text; text += length ? length : 1) {
        length = text_utf8_length(text);
        if (utf8_is_printable(text))
            buffer_append(&out, text, length);
        else
            buffer_add(&out, *text == '\n' || *text == '\t' ? " " : "?");
    }
    return buffer_finish(&out, arena);
}
