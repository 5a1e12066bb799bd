/* Command lines: building an argv, and splitting, quoting and redacting words as a POSIX shell has
 * them. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

/* `more` ends with NULL. */
void argv_extend(struct arena *arena, struct strlist *argv, const char *const *more);
void argv_printf(struct arena *arena, struct strlist *argv, const char *format, ...) PRINTF_LIKE(3);
/* Adds "--NAME=VALUE", unless `value` is NULL or empty. */
void argv_add_option(struct arena *arena, struct strlist *argv, const char *name,
                     const char *value);

struct shell_words {
    struct strlist words;
    bool needs_shell; /* for an expansion, a pipe, an assignment or the like, which stay as typed */
};

/* False if a quote is left open. */
bool shell_words_split(struct arena *arena, const char *text, struct shell_words *split);
const char *shell_words_join(struct arena *arena, const struct strlist *words);

/* Masks each assignment or option that is named like a secret, and each URL with a password, to the
 * end of its line, since it may have quoted blanks. */
const char *shell_redact_secrets(struct arena *arena, const char *text);
