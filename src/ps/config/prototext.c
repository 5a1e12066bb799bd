#include "ps/config/prototext.h"

#include "base/json.h"
#include "base/text.h"
#include "ps/config/tokens.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* No field's name can start so. */
#define LINES "@lines"
#define OWN_LINE "@"

enum {
    DEEPEST = 16,
    MAX_NAME = 64,
    MAX_REPEATS = 100000,
    MAX_MESSAGES = 100000,
};

struct level {
    const struct proto_field *schema;
    json_t *object;
    char closer;
    /* Of the field whose list of messages is open at this level. */
    const struct proto_field *listed;
    json_t *list;
};

struct parser {
    struct tokens tokens;
    const char *source;
    struct error *error;
    locale_t plain; /* a library's host may have a locale with a decimal comma */
    struct level levels[DEEPEST];
    int depth;
    int messages;
    char name[MAX_NAME]; /* of the current field, as the schema spells it */
};

static bool complain(struct parser *parser, const char *expected)
{
    const struct tokens *tokens = &parser->tokens;
    if (tokens->kind == TOKEN_BAD)
        return fail_invalid(parser->error, "%s, line %d: %s", parser->source, tokens->line,
                            tokens->text.data);
    return fail_invalid(parser->error, "%s, line %d: expected %s%s%s%s", parser->source,
                        tokens->token_line, expected, *parser->name ? " for " : "", parser->name,
                        tokens->kind == TOKEN_END ? ", and the text ends" : "");
}

/* The place of `word` among `words`, or -1. `spelling` gets the list's own, if it is not NULL. */
static int find_word(const char *words, const char *word, char *spelling)
{
    for (int place = 0; *words; place++) {
        size_t length = strcspn(words, " ");
        if (length == strlen(word) && strncasecmp(words, word, length) == 0) {
            if (spelling)
                snprintf(spelling, MAX_NAME, "%.*s", (int)length, words);
            return place;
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

static json_t *read_real(const struct parser *parser, const char *word)
{
    char *end;
    double number = strtod_l(word, &end, parser->plain);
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

static json_t *read_word(const struct parser *parser, const struct proto_field *field)
{
    const char *word = buffer_text(&parser->tokens.text);
    int truth = find_word("false true f t 0 1", word, NULL);
    if (field->type == PROTO_BOOLEAN)
        return truth < 0 ? NULL : json_boolean(truth % 2);
    if (field->type == PROTO_ENUM)
        return read_enum(field->values, word);
    return field->type == PROTO_REAL ? read_real(parser, word)
                                     : read_integer(word, field->type == PROTO_INTEGER);
}

/* Takes over `value`. */
static bool store(struct parser *parser, json_t *list, json_t *value)
{
    if (!list)
        return json_object_set_new(parser->levels[parser->depth].object, parser->name, value) == 0;
    json_array_append_new(list, value);
    return json_array_size(list) <= MAX_REPEATS || complain(parser, "at most 100,000 values");
}

static bool read_scalar(struct parser *parser, const struct proto_field *field, json_t *list)
{
    static const char *const expected[] = {[PROTO_STRING] = "a string in quotes",
                                           [PROTO_INTEGER] = "a whole number",
                                           [PROTO_UNSIGNED] = "a whole number that is not negative",
                                           [PROTO_REAL] = "a number",
                                           [PROTO_BOOLEAN] = "true or false"};
    struct tokens *tokens = &parser->tokens;
    json_t *value = NULL;
    if (tokens->kind == (field->type == PROTO_STRING ? TOKEN_STRING : TOKEN_WORD))
        value = field->type == PROTO_STRING ? json_text(buffer_text(&tokens->text))
                                            : read_word(parser, field);
    if (!value) {
        char choice[200];
        snprintf(choice, sizeof choice, "one of %s", field->values ? field->values : "");
        return complain(parser, field->type == PROTO_ENUM ? choice : expected[field->type]);
    }
    tokens_next(tokens);
    return store(parser, list, value);
}

static void note_line(json_t *message, const char *field, int line)
{
    if (!json_object_get(message, LINES))
        json_object_set_new(message, LINES, json_object());
    json_object_set_new(json_object_get(message, LINES), field, json_integer(line));
}

static bool open_message(struct parser *parser, const struct proto_field *field, json_t *list)
{
    int line = parser->tokens.token_line;
    bool has_braces = tokens_take(&parser->tokens, '{');
    if (!has_braces && !tokens_take(&parser->tokens, '<'))
        return complain(parser, "{");
    if (parser->depth + 1 == DEEPEST || ++parser->messages > MAX_MESSAGES)
        return complain(parser, "at most 100,000 blocks, nested 15 deep,");
    json_t *object =
        list ? NULL : json_object_get(parser->levels[parser->depth].object, parser->name);
    if (!object && !store(parser, list, object = json_object()))
        return false;
    note_line(object, OWN_LINE, line);
    parser->levels[++parser->depth] =
        (struct level){field->message, object, has_braces ? '}' : '>'};
    return true;
}

static void skip_separator(struct parser *parser)
{
    if (!tokens_take(&parser->tokens, ','))
        tokens_take(&parser->tokens, ';');
}

static bool close_message(struct parser *parser)
{
    struct level *level = &parser->levels[--parser->depth];
    if (level->listed && tokens_take(&parser->tokens, ','))
        return open_message(parser, level->listed, level->list);
    if (level->listed && !tokens_take(&parser->tokens, ']'))
        return complain(parser, "a comma or ]");
    level->listed = NULL;
    skip_separator(parser);
    return true;
}

/* After its [, and not empty. */
static bool read_list(struct parser *parser, const struct proto_field *field, json_t *list)
{
    if (field->type == PROTO_MESSAGE) {
        parser->levels[parser->depth].listed = field;
        parser->levels[parser->depth].list = list;
        return open_message(parser, field, list);
    }
    do
        if (!read_scalar(parser, field, list))
            return false;
    while (tokens_take(&parser->tokens, ','));
    return tokens_take(&parser->tokens, ']') || complain(parser, "a comma or ]");
}

static const struct proto_field *read_name(struct parser *parser)
{
    const struct level *level = &parser->levels[parser->depth];
    const struct proto_field *field = level->schema;
    struct tokens *tokens = &parser->tokens;
    if (tokens->kind != TOKEN_WORD) {
        complain(parser,
                 parser->depth ? "a field's name, or the end of a block" : "a field's name");
        return NULL;
    }
    while (field->names && find_word(field->names, tokens->text.data, parser->name) < 0)
        field++;
    if (!field->names) {
        error_set(parser->error, ERROR_INVALID,
                  "%s, line %d: there is no field %.64s in this place", parser->source,
                  tokens->token_line, tokens->text.data);
        return NULL;
    }
    note_line(level->object, parser->name, tokens->token_line);
    tokens_next(tokens);
    return field;
}

static bool read_field(struct parser *parser)
{
    json_t *object = parser->levels[parser->depth].object;
    const struct proto_field *field = read_name(parser);
    if (!field)
        return false;
    if (!tokens_take(&parser->tokens, ':') && field->type != PROTO_MESSAGE)
        return complain(parser, "a colon");
    if (field->repeated && !json_object_get(object, parser->name))
        json_object_set_new(object, parser->name, json_array());
    json_t *list = field->repeated ? json_object_get(object, parser->name) : NULL;
    int depth = parser->depth;
    bool good;
    if (list && tokens_take(&parser->tokens, '['))
        good = tokens_take(&parser->tokens, ']') || read_list(parser, field, list);
    else
        good = (field->type == PROTO_MESSAGE ? open_message : read_scalar)(parser, field, list);
    if (good && parser->depth == depth)
        skip_separator(parser);
    return good;
}

json_t *prototext_parse(const struct proto_field *schema, const char *source, const char *text,
                        size_t length, struct error *error)
{
    if (length > MAX_PROTOTEXT) {
        error_set(error, ERROR_INVALID, "%s is longer than 16 MiB", source);
        return NULL;
    }
    json_t *root = json_object();
    struct parser parser = {.source = source, .error = error, .levels[0] = {schema, root}};
    parser.plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    note_line(root, OWN_LINE, 1);
    tokens_begin(&parser.tokens, text, length);
    bool good = true;
    while (good && (parser.depth > 0 || parser.tokens.kind != TOKEN_END)) {
        *parser.name = '\0';
        bool closes =
            parser.depth > 0 && tokens_take(&parser.tokens, parser.levels[parser.depth].closer);
        good = closes ? close_message(&parser) : read_field(&parser);
    }
    buffer_free(&parser.tokens.text);
    freelocale(parser.plain);
    if (!good)
        json_decref(root);
    return good ? root : NULL;
}

int prototext_line(const json_t *message, const char *field)
{
    const json_t *lines = json_object_get(message, LINES);
    int line = field ? json_get_int(lines, field) : 0;
    return line ? line : json_get_int(lines, OWN_LINE);
}

double prototext_real(const json_t *value, double otherwise)
{
    if (json_is_boolean(value))
        return json_is_true(value) ? INFINITY : -INFINITY;
    return value ? json_number_value(value) : otherwise;
}
