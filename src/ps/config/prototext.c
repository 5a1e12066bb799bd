#include "ps/config/prototext.h"

#include "base/buffer.h"
#include "base/json.h"
#include "base/text.h"

#include <ctype.h>
#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* The lexer */

struct prototext_lexer {
    const char *at, *end;
    int line;

    /* The current token. */
    enum {
        TOKEN_END,
        TOKEN_WORD, /* a name or a number */
        TOKEN_STRING,
        TOKEN_MARK, /* punctuation */
        TOKEN_BAD,  /* its text is the error message */
    } kind;
    struct buffer text;
    int token_line;
};

static char peek(const struct prototext_lexer *lexer)
{
    return (char)(lexer->at < lexer->end ? *lexer->at : 0);
}

static bool is_one_of(char byte, const char *bytes)
{
    return byte && strchr(bytes, byte);
}

static void skip_blanks(struct prototext_lexer *lexer)
{
    for (bool in_comment = false; lexer->at < lexer->end; lexer->at++) {
        char byte = *lexer->at;
        bool ends_line =
            byte == '\n' || (byte == '\r' && (lexer->at + 1 == lexer->end || lexer->at[1] != '\n'));
        in_comment = !ends_line && (in_comment || byte == '#');
        lexer->line += ends_line;
        if (!in_comment && !is_one_of(byte, " \t\r\n\v\f"))
            return;
    }
}

static void set_bad_token(struct prototext_lexer *lexer, const char *why)
{
    lexer->kind = TOKEN_BAD;
    buffer_consume(&lexer->text, lexer->text.length);
    buffer_add(&lexer->text, why);
}

static int digit_value(char byte)
{
    const char *digits = "0123456789abcdef";
    const char *found = byte ? strchr(digits, tolower((unsigned char)byte)) : NULL;
    return found ? (int)(found - digits) : 16;
}

/* -1 if there is no digit. */
static long read_digits(struct prototext_lexer *lexer, int base, int max_digits)
{
    long value = -1;
    for (; max_digits > 0 && digit_value(peek(lexer)) < base; max_digits--)
        value = (value < 0 ? 0 : value * base) + digit_value(*lexer->at++);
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

static bool read_escape(struct prototext_lexer *lexer)
{
    static const char letters[] = "abfnrtv\\'\"?";
    static const char meanings[] = "\a\b\f\n\r\t\v\\'\"?";
    char letter = peek(lexer);
    long byte = read_digits(lexer, 8, 3);
    lexer->at += byte < 0 && letter;
    if (letter == 'u' || letter == 'U')
        return add_code_point(&lexer->text, read_digits(lexer, 16, letter == 'u' ? 4 : 8));
    if (is_one_of(letter, "xX"))
        byte = read_digits(lexer, 16, 2);
    else if (is_one_of(letter, letters))
        byte = (unsigned char)meanings[strchr(letters, letter) - letters];
    buffer_append(&lexer->text, &(char){(char)byte}, 1);
    return byte >= 0 && byte <= 0xff;
}

/* Adjacent strings are concatenated. */
static void read_strings(struct prototext_lexer *lexer)
{
    lexer->kind = TOKEN_STRING;
    while (is_one_of(peek(lexer), "\"'")) {
        for (char quote = *lexer->at++; peek(lexer) != quote;) {
            if (!peek(lexer) || peek(lexer) == '\n') {
                set_bad_token(lexer, "a string is not closed on its line");
                return;
            }
            if (*lexer->at++ != '\\') {
                buffer_append(&lexer->text, lexer->at - 1, 1);
            } else if (!read_escape(lexer)) {
                set_bad_token(lexer, "a string has a backslash that begins no escape");
                return;
            }
        }
        lexer->at++;
        skip_blanks(lexer);
    }
}

static bool is_in_word(char byte)
{
    return (isascii(byte) && isalnum((unsigned char)byte)) || is_one_of(byte, "_.+-");
}

static void lexer_next(struct prototext_lexer *lexer)
{
    if (lexer->kind == TOKEN_BAD)
        return;
    skip_blanks(lexer);
    buffer_consume(&lexer->text, lexer->text.length);
    lexer->token_line = lexer->line;
    const char *start = lexer->at;
    if (lexer->at == lexer->end) {
        lexer->kind = TOKEN_END;
    } else if (is_one_of(*start, "\"'")) {
        read_strings(lexer);
    } else if (is_one_of(*start, "{}<>[]:,;")) {
        lexer->kind = TOKEN_MARK;
        buffer_append(&lexer->text, lexer->at++, 1);
    } else if (is_in_word(*start)) {
        lexer->kind = TOKEN_WORD;
        while (is_in_word(peek(lexer)))
            lexer->at++;
        buffer_append(&lexer->text, start, (size_t)(lexer->at - start));
    } else {
        set_bad_token(lexer,
                      "a character belongs in neither a name nor a number; is the text UTF-8?");
    }
}

/* Advances if the current token is that punctuation mark. */
static bool lexer_accept(struct prototext_lexer *lexer, char mark)
{
    if (lexer->kind != TOKEN_MARK || *lexer->text.data != mark)
        return false;
    lexer_next(lexer);
    return true;
}

/* The parser, by recursive descent. It goes no deeper than the schema. */

/* The members that hold line numbers. No field's name can start with @. */
#define LINES "@lines"
#define OWN_LINE "@"

enum {
    MAX_NAME_BYTES = 64,
    MAX_REPEATS = 100000,
    MAX_MESSAGES = 100000,
};

struct prototext_parser {
    struct prototext_lexer lexer;
    const char *source;
    struct error *error;
    locale_t c_locale; /* a library's host may have a locale with a decimal comma */
    int messages;
    char name[MAX_NAME_BYTES]; /* of the current field, as the schema spells it */
};

static bool fail_expected(struct prototext_parser *parser, const char *expected)
{
    const struct prototext_lexer *lexer = &parser->lexer;
    if (lexer->kind == TOKEN_BAD)
        return fail_invalid(parser->error, "%s, line %d: %s", parser->source, lexer->line,
                            lexer->text.data);
    return fail_invalid(parser->error, "%s, line %d: expected %s%s%s%s", parser->source,
                        lexer->token_line, expected, *parser->name ? " for " : "", parser->name,
                        lexer->kind == TOKEN_END ? ", and the text ends" : "");
}

/* The index of `word` among `words`, or -1. `spelling` gets the list's own, if it is not NULL. */
static int find_word(const char *words, const char *word, char *spelling)
{
    for (int index = 0; *words; index++) {
        size_t length = strcspn(words, " ");
        if (length == strlen(word) && strncasecmp(words, word, length) == 0) {
            if (spelling)
                snprintf(spelling, MAX_NAME_BYTES, "%.*s", (int)length, words);
            return index;
        }
        words += length + (words[length] == ' ');
    }
    return -1;
}

static json_t *read_integer(const char *word, bool is_signed)
{
    char *end;
    errno = 0;
    long long number = strtoll(word, &end, 0);
    return *end || errno || (number < 0 && !is_signed) ? NULL : json_integer(number);
}

static json_t *read_real(const struct prototext_parser *parser, const char *word)
{
    char *end;
    double number = strtod_l(word, &end, parser->c_locale);
    if (end == word || (*end && strcasecmp(end, "f") != 0) || isnan(number))
        return NULL;
    return isinf(number) ? json_boolean(number > 0) : json_real(number);
}

static json_t *read_enum(const char *values, const char *word)
{
    int last = 0;
    int number = find_word(values, word, NULL);
    for (const char *at = values; *at; at++)
        last += *at == ' ';
    return number >= 0 || text_to_int(word, 0, last, &number) ? json_integer(number) : NULL;
}

static json_t *read_word(const struct prototext_parser *parser, const struct proto_field *field)
{
    const char *word = buffer_text(&parser->lexer.text);
    int truth = find_word("false true f t 0 1", word, NULL);
    if (field->type == PROTO_BOOLEAN)
        return truth < 0 ? NULL : json_boolean(truth % 2);
    if (field->type == PROTO_ENUM)
        return read_enum(field->values, word);
    return field->type == PROTO_REAL ? read_real(parser, word)
                                     : read_integer(word, field->type == PROTO_INTEGER);
}

/* NULL if it fails. */
static json_t *read_scalar(struct prototext_parser *parser, const struct proto_field *field)
{
    static const char *const expected[] = {[PROTO_STRING] = "a string in quotes",
                                           [PROTO_INTEGER] = "a whole number",
                                           [PROTO_UNSIGNED] = "a whole number that is not negative",
                                           [PROTO_REAL] = "a number",
                                           [PROTO_BOOLEAN] = "true or false"};
    struct prototext_lexer *lexer = &parser->lexer;
    json_t *value = NULL;
    if (lexer->kind == (field->type == PROTO_STRING ? TOKEN_STRING : TOKEN_WORD))
        value = field->type == PROTO_STRING ? json_text(buffer_text(&lexer->text))
                                            : read_word(parser, field);
    if (!value) {
        char choice[200];
        snprintf(choice, sizeof choice, "one of %s", field->values ? field->values : "");
        fail_expected(parser, field->type == PROTO_ENUM ? choice : expected[field->type]);
        return NULL;
    }
    lexer_next(lexer);
    return value;
}

static void set_line(json_t *message, const char *field, int line)
{
    if (!json_object_get(message, LINES))
        json_object_set_new(message, LINES, json_object());
    json_object_set_new(json_object_get(message, LINES), field, json_integer(line));
}

static bool read_field(struct prototext_parser *parser, const struct proto_field *schema,
                       json_t *message, const char *expected);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_block(struct prototext_parser *parser, const struct proto_field *schema,
                       json_t *message)
{
    set_line(message, OWN_LINE, parser->lexer.token_line);
    bool has_braces = lexer_accept(&parser->lexer, '{');
    if (!has_braces && !lexer_accept(&parser->lexer, '<'))
        return fail_expected(parser, "{");
    if (++parser->messages > MAX_MESSAGES)
        return fail_expected(parser, "at most 100,000 blocks");
    while (!lexer_accept(&parser->lexer, has_braces ? '}' : '>'))
        if (!read_field(parser, schema, message, "a field's name, or the end of a block"))
            return false;
    *parser->name = '\0';
    return true;
}

/* Appends it to `list` if the field is repeated, or else makes it a member of `message`. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_value(struct prototext_parser *parser, const struct proto_field *field,
                       json_t *message, json_t *list)
{
    bool is_block = field->type == PROTO_MESSAGE;
    json_t *earlier = list ? NULL : json_object_get(message, parser->name);
    if (is_block && earlier)
        return read_block(parser, field->message, earlier);
    json_t *value = is_block ? json_object() : read_scalar(parser, field);
    if (!value)
        return false;
    if (list)
        json_array_append_new(list, value);
    else
        json_object_set_new(message, parser->name, value);
    if (json_array_size(list) > MAX_REPEATS)
        return fail_expected(parser, "at most 100,000 values");
    return is_block ? read_block(parser, field->message, value) : true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_list(struct prototext_parser *parser, const struct proto_field *field,
                      json_t *list)
{
    if (lexer_accept(&parser->lexer, ']'))
        return true;
    do
        if (!read_value(parser, field, NULL, list))
            return false;
    while (lexer_accept(&parser->lexer, ','));
    if (!lexer_accept(&parser->lexer, ']'))
        return fail_expected(parser, "a comma or ]");
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_field(struct prototext_parser *parser, const struct proto_field *schema,
                       json_t *message, const char *expected)
{
    struct prototext_lexer *lexer = &parser->lexer;
    const struct proto_field *field = schema;
    *parser->name = '\0';
    if (lexer->kind != TOKEN_WORD)
        return fail_expected(parser, expected);
    while (field->names && find_word(field->names, lexer->text.data, parser->name) < 0)
        field++;
    if (!field->names)
        return fail_invalid(parser->error, "%s, line %d: there is no field %.64s in this place",
                            parser->source, lexer->token_line, lexer->text.data);
    set_line(message, parser->name, lexer->token_line);
    lexer_next(lexer);
    if (!lexer_accept(lexer, ':') && field->type != PROTO_MESSAGE)
        return fail_expected(parser, "a colon");

    if (field->repeated && !json_object_get(message, parser->name))
        json_object_set_new(message, parser->name, json_array());
    json_t *list = field->repeated ? json_object_get(message, parser->name) : NULL;
    bool ok = list && lexer_accept(lexer, '[') ? read_list(parser, field, list)
                                               : read_value(parser, field, message, list);
    if (ok && !lexer_accept(lexer, ','))
        lexer_accept(lexer, ';');
    return ok;
}

json_t *prototext_parse(const struct proto_field *schema, const char *source, const char *text,
                        size_t length, struct error *error)
{
    if (length > MAX_PROTOTEXT_BYTES) {
        error_set(error, ERROR_INVALID, "%s is longer than 16 MiB", source);
        return NULL;
    }
    struct prototext_parser parser = {
        .lexer = {.at = text, .end = text + length, .line = 1},
        .source = source,
        .error = error,
        .c_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0),
    };
    size_t mark = strlen(BYTE_ORDER_MARK);
    parser.lexer.at += length >= mark && memcmp(text, BYTE_ORDER_MARK, mark) == 0 ? mark : 0;
    lexer_next(&parser.lexer);
    json_t *root = json_object();
    set_line(root, OWN_LINE, 1);
    bool ok = true;
    while (ok && parser.lexer.kind != TOKEN_END)
        ok = read_field(&parser, schema, root, "a field's name");
    buffer_free(&parser.lexer.text);
    freelocale(parser.c_locale);
    if (!ok)
        json_decref(root);
    return ok ? root : NULL;
}

int prototext_line(const json_t *message, const char *field)
{
    const json_t *lines = json_object_get(message, LINES);
    int line = field ? json_get_int(lines, field) : 0;
    return line ? line : json_get_int(lines, OWN_LINE);
}

double prototext_real(const json_t *value, double fallback)
{
    if (json_is_boolean(value))
        return json_is_true(value) ? INFINITY : -INFINITY;
    return value ? json_number_value(value) : fallback;
}
