/* Words as a POSIX shell writes and reads them. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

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
