/* The words of protocol buffers' text format. */
#pragma once

#include "base/buffer.h"

#include <stdbool.h>

struct tokens {
    const char *at, *end;
    int line;

    /* The current one. */
    enum {
        TOKEN_END,
        TOKEN_WORD, /* a name or a number */
        TOKEN_STRING,
        TOKEN_MARK,
        TOKEN_BAD, /* its text says why */
    } kind;
    struct buffer text;
    int token_line;
};

/* Reads the first. Free `text` when done. */
void tokens_begin(struct tokens *tokens, const char *text, size_t length);
void tokens_next(struct tokens *tokens);

/* Moves on if the current one is that mark. */
bool tokens_take(struct tokens *tokens, char mark);
