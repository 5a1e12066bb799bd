#include "ps/config/tokens.h"

#include "base/text.h"

#include <ctype.h>
#include <string.h>

static char peek(const struct tokens *tokens)
{
    return (char)(tokens->at < tokens->end ? *tokens->at : 0);
}

static bool is_one_of(char byte, const char *bytes)
{
    return byte && strchr(bytes, byte);
}

static void skip_blanks(struct tokens *tokens)
{
    for (bool in_comment = false; tokens->at < tokens->end; tokens->at++) {
        char byte = *tokens->at;
        bool ends_line = byte == '\n' ||
                         (byte == '\r' && (tokens->at + 1 == tokens->end || tokens->at[1] != '\n'));
        in_comment = !ends_line && (in_comment || byte == '#');
        tokens->line += ends_line;
        if (!in_comment && !is_one_of(byte, " \t\r\n\v\f"))
            return;
    }
}

static void give_up(struct tokens *tokens, const char *why)
{
    tokens->kind = TOKEN_BAD;
    buffer_consume(&tokens->text, tokens->text.length);
    buffer_add(&tokens->text, why);
}

static int digit_value(char byte)
{
    const char *digits = "0123456789abcdef";
    const char *found = byte ? strchr(digits, tolower((unsigned char)byte)) : NULL;
    return found ? (int)(found - digits) : 16;
}

/* -1 if there is no digit. */
static long read_digits(struct tokens *tokens, int base, int most)
{
    long value = -1;
    for (; most > 0 && digit_value(peek(tokens)) < base; most--)
        value = (value < 0 ? 0 : value * base) + digit_value(*tokens->at++);
    return value;
}

static bool add_code_point(struct buffer *text, long point)
{
    if (point < 0 || point > 0x10ffff)
        return false;
    int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    buffer_append(text, &(char){(char)((more ? 0xff80 >> more : 0) | point >> 6 * more)}, 1);
    while (more-- > 0)
        buffer_append(text, &(char){(char)(0x80 | (point >> 6 * more & 0x3f))}, 1);
    return true;
}

static bool read_escape(struct tokens *tokens)
{
    static const char letters[] = "abfnrtv\\'\"?";
    static const char meanings[] = "\a\b\f\n\r\t\v\\'\"?";
    char letter = peek(tokens);
    long byte = read_digits(tokens, 8, 3);
    tokens->at += byte < 0 && letter;
    if (letter == 'u' || letter == 'U')
        return add_code_point(&tokens->text, read_digits(tokens, 16, letter == 'u' ? 4 : 8));
    if (is_one_of(letter, "xX"))
        byte = read_digits(tokens, 16, 2);
    else if (is_one_of(letter, letters))
        byte = (unsigned char)meanings[strchr(letters, letter) - letters];
    buffer_append(&tokens->text, &(char){(char)byte}, 1);
    return byte >= 0 && byte <= 0xff;
}

/* Strings that follow each other are one. */
static void read_strings(struct tokens *tokens)
{
    tokens->kind = TOKEN_STRING;
    for (; is_one_of(peek(tokens), "\"'"); tokens->at++, skip_blanks(tokens)) {
        for (char quote = *tokens->at++; peek(tokens) != quote;) {
            if (!peek(tokens) || peek(tokens) == '\n') {
                give_up(tokens, "a string is not closed on its line");
                return;
            }
            if (*tokens->at++ != '\\') {
                buffer_append(&tokens->text, tokens->at - 1, 1);
            } else if (!read_escape(tokens)) {
                give_up(tokens, "a string has a backslash that begins no escape");
                return;
            }
        }
    }
}

static bool is_in_word(char byte)
{
    return (isascii(byte) && isalnum((unsigned char)byte)) || is_one_of(byte, "_.+-");
}

void tokens_next(struct tokens *tokens)
{
    if (tokens->kind == TOKEN_BAD)
        return;
    skip_blanks(tokens);
    buffer_consume(&tokens->text, tokens->text.length);
    tokens->token_line = tokens->line;
    const char *start = tokens->at;
    if (tokens->at == tokens->end) {
        tokens->kind = TOKEN_END;
    } else if (is_one_of(*start, "\"'")) {
        read_strings(tokens);
    } else if (is_one_of(*start, "{}<>[]:,;")) {
        tokens->kind = TOKEN_MARK;
        buffer_append(&tokens->text, tokens->at++, 1);
    } else if (is_in_word(*start)) {
        tokens->kind = TOKEN_WORD;
        while (is_in_word(peek(tokens)))
            tokens->at++;
        buffer_append(&tokens->text, start, (size_t)(tokens->at - start));
    } else {
        give_up(tokens, "a character belongs in neither a name nor a number; is the text UTF-8?");
    }
}

void tokens_begin(struct tokens *tokens, const char *text, size_t length)
{
    size_t mark = strlen(BYTE_ORDER_MARK);
    *tokens = (struct tokens){.at = text, .end = text + length, .line = 1};
    tokens->at += length >= mark && memcmp(text, BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
    tokens_next(tokens);
}

bool tokens_take(struct tokens *tokens, char mark)
{
    bool is_it = tokens->kind == TOKEN_MARK && *tokens->text.data == mark;
    if (is_it)
        tokens_next(tokens);
    return is_it;
}
