/* Small operations on C strings. */
#pragma once

#include "base/alloc.h"

#include <stdbool.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

bool text_equal(const char *a, const char *b);
bool text_starts(const char *text, const char *prefix);
bool text_ends(const char *text, const char *suffix);

/* True for NULL too. */
bool text_is_blank(const char *text);

/* Cuts blanks off both ends, in place. */
char *text_trim(char *text);

/* The lists end with NULL. The first ignores letter case. */
bool text_has_any(const char *text, const char *const *needles);
bool text_starts_any(const char *text, const char *const *prefixes);
bool text_is_among(const char *text, const char *const *words);

/* A whole decimal number within [min, max]. Blanks may surround it. */
bool text_to_int(const char *text, int min, int max, int *number);

/* The length of the well-formed UTF-8 character at `text`, or 0. */
size_t text_utf8_length(const char *text);

/* Whether the character at `text` may go to a terminal. False for what is not UTF-8, for C0 and C1
 * controls, for line and paragraph separators, and for Unicode's bidirectional controls. */
bool utf8_is_printable(const char *text);

/* `text` on one line: a newline or a tab becomes a blank, and any other such character a "?". */
char *text_printable_line(struct arena *arena, const char *text);

/* `text` with each byte that is not UTF-8 replaced by U+FFFD. */
const char *text_as_utf8(struct arena *arena, const char *text);

/* `text` as one word of a POSIX shell command. */
const char *text_shell_quote(struct arena *arena, const char *text);

/* `text` as one short component of a path. */
const char *text_as_file_name(struct arena *arena, const char *text);

/* The closest match so far to a word that the user may have mistyped. Start it zeroed. */
struct suggestion {
    const char *word;
    size_t distance;
};

void suggestion_consider(struct suggestion *best, const char *typed, const char *candidate);

static inline const char *plural(long count)
{
    return count == 1 ? "" : "s";
}
