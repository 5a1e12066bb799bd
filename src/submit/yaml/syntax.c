#include "submit/yaml/syntax.h"

#include "base/buffer.h"
#include "base/text.h"
#include "submit/yaml/scalar.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <yaml.h>

/* Told from a quoted "<<" by its address. */
static const char merge_key[] = "<<";

struct reader {
    struct arena *arena;
    const char *name, *bytes;
    size_t length;
    yaml_parser_t parser;
    yaml_event_t event;
    json_t *anchors;        /* each name's place in `anchored` */
    struct buffer anchored; /* pointers to values */
    struct error *error;
};

bool syntax_is_merge(const struct value *key)
{
    return key->text == merge_key;
}

/* As in YAML, a line ends with LF, CR LF or CR. */
static int line_at(const struct reader *reader, size_t offset)
{
    int line = 1;
    const char *bytes = reader->bytes;
    for (size_t i = 0; i < offset && i < reader->length; i++)
        line += bytes[i] == '\r' || (bytes[i] == '\n' && (i == 0 || bytes[i - 1] != '\r'));
    return line;
}

/* Pasted text brings signs that look like YAML's, and the parser stumbles only some lines later. */
static const char *advice(const struct reader *reader)
{
    static const char *const lookalikes[][2] = {{":\xc2\xa0", "a no-break space after its colon"},
                                                {"\n\xc2\xa0", "no-break spaces for indentation"},
                                                {"\r\xc2\xa0", "no-break spaces for indentation"}};
    for (size_t i = 0; i < COUNT_OF(lookalikes); i++) {
        const char *at =
            memmem(reader->bytes, reader->length, lookalikes[i][0], strlen(lookalikes[i][0]));
        if (at)
            return arena_printf(reader->arena, "line %d has %s",
                                line_at(reader, (size_t)(at - reader->bytes) + 1),
                                lookalikes[i][1]);
    }
    return "check the indentation, which takes no tabs, and put text that has YAML's signs in "
           "quotes";
}

static bool refuse_syntax(const struct reader *reader)
{
    const yaml_parser_t *parser = &reader->parser;
    if (!parser->problem)
        return fail(reader->error, ERROR_FAILED, "%s: out of memory", reader->name);
    if (parser->error == YAML_READER_ERROR)
        return fail_invalid(reader->error, "%s:%d: %s; the file must be text in UTF-8",
                            reader->name, line_at(reader, parser->problem_offset), parser->problem);
    const char *context = parser->context
                              ? arena_printf(reader->arena, " (%s, from line %zu)", parser->context,
                                             parser->context_mark.line + 1)
                              : "";
    return fail_invalid(reader->error, "%s:%zu: %s%s; %s", reader->name,
                        parser->problem_mark.line + 1, parser->problem, context, advice(reader));
}

static bool advance(struct reader *reader)
{
    yaml_event_delete(&reader->event);
    return yaml_parser_parse(&reader->parser, &reader->event) || refuse_syntax(reader);
}

static struct value *new_value(const struct reader *reader, enum value_kind kind)
{
    struct value *value = arena_alloc(reader->arena, 1, sizeof *value);
    *value = (struct value){.kind = kind,
                            .text = "",
                            .path = "",
                            .file = reader->name,
                            .line = (int)reader->event.start_mark.line + 1};
    return value;
}

static bool refuse_here(const struct reader *reader, const char *why)
{
    return value_refuse(new_value(reader, VALUE_NULL), reader->error, "%s", why);
}

static const char *keep(const struct reader *reader, const yaml_char_t *text)
{
    return text ? arena_strdup(reader->arena, (const char *)text) : NULL;
}

/* Only a finished value is remembered, so none can hold itself. */
static void remember(struct reader *reader, const char *anchor, const struct value *value)
{
    if (!anchor)
        return;
    size_t place = reader->anchored.length / sizeof(void *);
    json_object_set_new_nocheck(reader->anchors, anchor, json_integer((json_int_t)place));
    buffer_append(&reader->anchored, (const void *)&value, sizeof(void *));
}

/* No message repeats the name, which may be a password that starts with a star. */
static bool read_alias(const struct reader *reader, const struct value **value)
{
    json_t *place = json_object_get(reader->anchors, (const char *)reader->event.data.alias.anchor);
    if (!place)
        return refuse_here(reader, "this alias names no anchor that ends before it; put text that "
                                   "starts with * in quotes");
    *value = ((const struct value **)reader->anchored.data)[json_integer_value(place)];
    return true;
}

static bool refuse_tag(const struct reader *reader)
{
    return refuse_here(reader, "this tag is unknown or does not fit its value; put text that "
                               "starts with ! in quotes");
}

static bool is_decimal_number(const char *text)
{
    char *end;
    return !text[strspn(text, "0123456789+-.eE")] && isfinite(strtod(text, &end)) && *text && !*end;
}

/* False if the text cannot be of the tag's type. */
static bool apply_tag(const char *tag, struct value *value)
{
    enum value_kind kind = scalar_kind(value->text);
    if (text_equal(tag, YAML_STR_TAG))
        return true;
    if (text_equal(tag, YAML_FLOAT_TAG)) {
        value->kind = VALUE_FLOAT;
        return kind == VALUE_FLOAT || is_decimal_number(value->text);
    }
    value->kind = kind;
    return (text_equal(tag, YAML_INT_TAG) && kind == VALUE_INTEGER) ||
           (text_equal(tag, YAML_BOOL_TAG) && kind == VALUE_BOOLEAN) ||
           (text_equal(tag, YAML_NULL_TAG) && kind == VALUE_NULL);
}

static bool read_scalar(struct reader *reader, const struct value **result)
{
    const yaml_event_t *event = &reader->event;
    struct value *value = new_value(reader, VALUE_STRING);
    const char *tag = (const char *)event->data.scalar.tag;
    value->text = keep(reader, event->data.scalar.value);
    if (strlen(value->text) != event->data.scalar.length)
        return refuse_here(reader, "text cannot hold a NUL character");
    if (event->data.scalar.plain_implicit) {
        value->kind = scalar_kind(value->text);
        value->text = text_equal(value->text, merge_key) ? merge_key : value->text;
    } else if (tag && !apply_tag(tag, value)) {
        return refuse_tag(reader);
    }
    if (value->kind == VALUE_INTEGER && event->data.scalar.length > MAX_INTEGER)
        return value_refuse(value, reader->error,
                            "an integer can have %d digits at most; put "
                            "it in quotes",
                            MAX_INTEGER);
    if (value->kind != VALUE_NULL && value->kind != VALUE_STRING)
        value->number = scalar_number(value->kind, value->text);
    remember(reader, keep(reader, event->data.scalar.anchor), value);
    *result = value;
    return true;
}

static bool read_value(struct reader *reader, int depth, const struct value **value);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_items(struct reader *reader, int depth, struct buffer *items)
{
    while (advance(reader)) {
        yaml_event_type_t type = reader->event.type;
        if (type == YAML_SEQUENCE_END_EVENT || type == YAML_MAPPING_END_EVENT)
            return true;
        const struct value *item;
        if (!read_value(reader, depth + 1, &item))
            break;
        buffer_append(items, (const void *)&item, sizeof(void *));
    }
    return false;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_collection(struct reader *reader, int depth, const struct value **result)
{
    const yaml_event_t *event = &reader->event;
    bool is_map = event->type == YAML_MAPPING_START_EVENT;
    const char *anchor =
        keep(reader, is_map ? event->data.mapping_start.anchor : event->data.sequence_start.anchor);
    const char *tag =
        keep(reader, is_map ? event->data.mapping_start.tag : event->data.sequence_start.tag);
    if (tag && !text_equal(tag, is_map ? YAML_MAP_TAG : YAML_SEQ_TAG))
        return refuse_tag(reader);
    struct value *value = new_value(reader, is_map ? VALUE_MAP : VALUE_LIST);
    if (depth >= DEEPEST_NESTING)
        return value_refuse(value, reader->error, "lists and maps can nest %d deep at most",
                            DEEPEST_NESTING);

    struct buffer items = {0};
    bool is_read = read_items(reader, depth, &items);
    value->count = (int)(items.length / sizeof(void *));
    value->items = (const struct value **)buffer_finish(&items, reader->arena);
    remember(reader, anchor, value);
    *result = value;
    return is_read;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_value(struct reader *reader, int depth, const struct value **value)
{
    if (reader->event.type == YAML_ALIAS_EVENT)
        return read_alias(reader, value);
    if (reader->event.type == YAML_SCALAR_EVENT)
        return read_scalar(reader, value);
    return read_collection(reader, depth, value);
}

/* An empty document, as after a closing "---", is passed over. */
static bool read_stream(struct reader *reader, const struct value **root)
{
    while (advance(reader)) {
        if (reader->event.type == YAML_STREAM_END_EVENT)
            return true;
        if (reader->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        const struct value *value;
        if (!advance(reader) || !read_value(reader, 0, &value))
            break;
        if (value->kind != VALUE_NULL && *root)
            return value_refuse(value, reader->error,
                                "a second document starts here; remove the '---' before it");
        *root = value->kind == VALUE_NULL ? *root : value;
    }
    return false;
}

bool syntax_parse(struct arena *arena, const char *name, const char *bytes, size_t length,
                  const struct value **root, struct error *error)
{
    struct reader reader = {
        .arena = arena, .name = name, .bytes = bytes, .length = length, .error = error};
    if (!yaml_parser_initialize(&reader.parser))
        return refuse_syntax(&reader);
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)bytes, length);
    reader.anchors = json_object();
    *root = NULL;
    bool is_read = read_stream(&reader, root);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    json_decref(reader.anchors);
    buffer_free(&reader.anchored);
    return is_read;
}
