#include "submit/yaml/document.h"

#include "base/array.h"
#include "base/buffer.h"
#include "base/shell_words.h"
#include "base/text.h"
#include "submit/yaml/pyyaml.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <yaml.h>

/* Parsing: libyaml's events become a tree in which aliases are shared */

/* The key that merges other maps in. Its address distinguishes it from a quoted "<<". */
static const char merge_key[] = "<<";

struct yaml_reader {
    struct arena *arena;
    const char *name, *bytes;
    size_t length;
    yaml_parser_t parser;
    yaml_event_t event;
    json_t *anchors; /* each name's index in `anchored` */
    const struct value **anchored;
    int anchor_count;
    struct error *error;
};

/* As in YAML, a line ends with LF, CR LF or CR. */
static int line_at(const struct yaml_reader *reader, size_t offset)
{
    int line = 1;
    const char *bytes = reader->bytes;
    for (size_t i = 0; i < offset && i < reader->length; i++)
        line += bytes[i] == '\r' || (bytes[i] == '\n' && (i == 0 || bytes[i - 1] != '\r'));
    return line;
}

/* Pasted text can have no-break spaces, on which the parser fails only some lines later. */
static const char *syntax_advice(const struct yaml_reader *reader)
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
    return "check the indentation, which takes no tabs, and put text that has YAML's special "
           "characters in quotes";
}

static bool fail_syntax(const struct yaml_reader *reader)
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
                        parser->problem_mark.line + 1, parser->problem, context,
                        syntax_advice(reader));
}

static bool next_event(struct yaml_reader *reader)
{
    yaml_event_delete(&reader->event);
    if (!yaml_parser_parse(&reader->parser, &reader->event))
        return fail_syntax(reader);
    return true;
}

static struct value *new_value(const struct yaml_reader *reader, enum value_kind kind)
{
    struct value *value = arena_alloc(reader->arena, 1, sizeof *value);
    *value = (struct value){.kind = kind,
                            .text = "",
                            .path = "",
                            .file = reader->name,
                            .line = (int)reader->event.start_mark.line + 1};
    return value;
}

static bool fail_here(const struct yaml_reader *reader, const char *why)
{
    return value_fail(new_value(reader, VALUE_NULL), reader->error, "%s", why);
}

static const char *copy_text(const struct yaml_reader *reader, const yaml_char_t *text)
{
    return text ? arena_strdup(reader->arena, (const char *)text) : NULL;
}

/* Only a finished value gets an anchor, so none can contain itself. */
static void define_anchor(struct yaml_reader *reader, const char *anchor, const struct value *value)
{
    if (!anchor)
        return;
    json_object_set_new_nocheck(reader->anchors, anchor, json_integer(reader->anchor_count));
    *ARRAY_ADD(reader->arena, reader->anchored, reader->anchor_count) = value;
}

/* No message repeats the name, which may be a password that starts with a star. */
static bool read_alias(const struct yaml_reader *reader, const struct value **value)
{
    json_t *index = json_object_get(reader->anchors, (const char *)reader->event.data.alias.anchor);
    if (!index)
        return fail_here(reader, "this alias names no anchor that ends before it; put text that "
                                 "starts with * in quotes");
    *value = reader->anchored[json_integer_value(index)];
    return true;
}

static bool fail_tag(const struct yaml_reader *reader)
{
    return fail_here(reader, "this tag is unknown or does not fit its value; put text that "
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

static bool read_scalar(struct yaml_reader *reader, const struct value **result)
{
    const yaml_event_t *event = &reader->event;
    struct value *value = new_value(reader, VALUE_STRING);
    const char *tag = (const char *)event->data.scalar.tag;
    value->text = copy_text(reader, event->data.scalar.value);
    if (strlen(value->text) != event->data.scalar.length)
        return fail_here(reader, "text cannot hold a NUL character");
    if (event->data.scalar.plain_implicit) {
        value->kind = scalar_kind(value->text);
        value->text = text_equal(value->text, merge_key) ? merge_key : value->text;
    } else if (tag && !apply_tag(tag, value)) {
        return fail_tag(reader);
    }
    if (value->kind == VALUE_INTEGER && event->data.scalar.length > MAX_INTEGER_LENGTH)
        return value_fail(value, reader->error,
                          "an integer can have %d digits at most; put it in quotes",
                          MAX_INTEGER_LENGTH);
    if (value->kind != VALUE_NULL && value->kind != VALUE_STRING)
        value->number = scalar_number(value->kind, value->text);
    define_anchor(reader, copy_text(reader, event->data.scalar.anchor), value);
    *result = value;
    return true;
}

static bool read_value(struct yaml_reader *reader, int depth, const struct value **value);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_collection(struct yaml_reader *reader, int depth, const struct value **result)
{
    const yaml_event_t *event = &reader->event;
    bool is_map = event->type == YAML_MAPPING_START_EVENT;
    const char *anchor = copy_text(reader, is_map ? event->data.mapping_start.anchor
                                                  : event->data.sequence_start.anchor);
    const char *tag =
        copy_text(reader, is_map ? event->data.mapping_start.tag : event->data.sequence_start.tag);
    if (tag && !text_equal(tag, is_map ? YAML_MAP_TAG : YAML_SEQ_TAG))
        return fail_tag(reader);
    struct value *value = new_value(reader, is_map ? VALUE_MAP : VALUE_LIST);
    if (depth >= MAX_YAML_DEPTH)
        return value_fail(value, reader->error, "lists and maps can nest %d deep at most",
                          MAX_YAML_DEPTH);

    while (next_event(reader)) {
        if (event->type == YAML_SEQUENCE_END_EVENT || event->type == YAML_MAPPING_END_EVENT) {
            define_anchor(reader, anchor, value);
            *result = value;
            return true;
        }
        if (!read_value(reader, depth + 1, ARRAY_ADD(reader->arena, value->items, value->count)))
            break;
    }
    return false;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool read_value(struct yaml_reader *reader, int depth, const struct value **value)
{
    if (reader->event.type == YAML_ALIAS_EVENT)
        return read_alias(reader, value);
    if (reader->event.type == YAML_SCALAR_EVENT)
        return read_scalar(reader, value);
    return read_collection(reader, depth, value);
}

/* An empty document, as after a closing "---", is skipped. */
static bool read_stream(struct yaml_reader *reader, const struct value **root)
{
    while (next_event(reader)) {
        if (reader->event.type == YAML_STREAM_END_EVENT)
            return true;
        if (reader->event.type != YAML_DOCUMENT_START_EVENT)
            continue;
        const struct value *value;
        if (!next_event(reader) || !read_value(reader, 0, &value))
            break;
        if (value->kind != VALUE_NULL && *root)
            return value_fail(value, reader->error,
                              "a second document starts here; remove the '---' before it");
        *root = value->kind == VALUE_NULL ? *root : value;
    }
    return false;
}

/* No value has a key or a path yet. A map's items are its keys and values in turn, and an alias is
 * the very value that it names. `root` is NULL if the file holds nothing. */
static bool parse_events(struct arena *arena, const char *name, const char *bytes, size_t length,
                         const struct value **root, struct error *error)
{
    struct yaml_reader reader = {
        .arena = arena, .name = name, .bytes = bytes, .length = length, .error = error};
    if (!yaml_parser_initialize(&reader.parser))
        return fail_syntax(&reader);
    yaml_parser_set_input_string(&reader.parser, (const unsigned char *)bytes, length);
    reader.anchors = json_object();
    *root = NULL;
    bool ok = read_stream(&reader, root);
    yaml_event_delete(&reader.event);
    yaml_parser_delete(&reader.parser);
    json_decref(reader.anchors);
    return ok;
}

/* Expansion: aliases are copied out, maps are merged, and each value gets its key and path */

struct yaml_expansion {
    struct arena *arena;
    int values;
    size_t bytes;
    struct error *error;
};

struct yaml_pair {
    const struct value *key, *value;
};

struct yaml_pairs {
    struct yaml_pair *items;
    int count;
    json_t *indexes; /* of each key in `items` */
};

/* Enforces the limits, since a few lines of aliases can stand for billions of values. */
static bool count_value(struct yaml_expansion *expansion, const struct value *source, int depth,
                        size_t bytes)
{
    expansion->bytes += bytes;
    if (depth > MAX_YAML_DEPTH)
        return value_fail(source, expansion->error, "lists and maps can nest %d deep at most",
                          MAX_YAML_DEPTH);
    if (++expansion->values > MAX_YAML_VALUES || expansion->bytes > MAX_YAML_EXPANDED_BYTES)
        return value_fail(source, expansion->error,
                          "with its aliases written out, a file can have "
                          "%d keys and values, and %d MiB, at most",
                          MAX_YAML_VALUES, MAX_YAML_EXPANDED_BYTES >> 20);
    return true;
}

static void put_pair(struct arena *arena, struct yaml_pairs *pairs, struct yaml_pair pair)
{
    json_t *index = json_object_get(pairs->indexes, pair.key->text);
    if (index) {
        pairs->items[json_integer_value(index)] = pair;
        return;
    }
    json_object_set_new_nocheck(pairs->indexes, pair.key->text, json_integer(pairs->count));
    *ARRAY_ADD(arena, pairs->items, pairs->count) = pair;
}

static bool collect_pairs(struct yaml_expansion *expansion, const struct value *map, int depth,
                          struct yaml_pairs *pairs);

/* Of several maps the first wins, so it is collected last. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool merge_maps(struct yaml_expansion *expansion, struct yaml_pair pair, int depth,
                       struct yaml_pairs *pairs)
{
    bool is_list = pair.value->kind == VALUE_LIST;
    for (int i = is_list ? pair.value->count - 1 : 0; i >= 0; i--) {
        const struct value *map = is_list ? pair.value->items[i] : pair.value;
        if (map->kind != VALUE_MAP)
            return value_fail(pair.key, expansion->error, "'<<' takes a map or a list of maps");
        if (!count_value(expansion, pair.key, depth, 0) ||
            !collect_pairs(expansion, map, depth + 1, pairs))
            return false;
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool collect_pairs(struct yaml_expansion *expansion, const struct value *map, int depth,
                          struct yaml_pairs *pairs)
{
    for (int i = 0; i < map->count; i += 2) {
        struct yaml_pair pair = {map->items[i], map->items[i + 1]};
        if (pair.key->text == merge_key && !merge_maps(expansion, pair, depth, pairs))
            return false;
    }
    for (int i = 0; i < map->count; i += 2) {
        struct yaml_pair pair = {map->items[i], map->items[i + 1]};
        if (!value_is_scalar(pair.key))
            return value_fail(pair.key, expansion->error, "a key cannot be a list or a map");
        if (!count_value(expansion, pair.key, depth, strlen(pair.key->text)))
            return false;
        if (pair.key->text != merge_key)
            put_pair(expansion->arena, pairs, pair);
    }
    return true;
}

static struct value *copy_value(struct yaml_expansion *expansion, const struct value *source,
                                const char *path)
{
    struct value *value = arena_alloc(expansion->arena, 1, sizeof *value);
    *value = *source;
    value->path = path;
    return value;
}

static bool expand(struct yaml_expansion *expansion, struct value *value, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool expand_list(struct yaml_expansion *expansion, struct value *list, int depth)
{
    const struct value **sources = list->items;
    list->items =
        (const struct value **)arena_alloc(expansion->arena, (size_t)list->count, sizeof(void *));
    for (int i = 0; i < list->count; i++) {
        const char *path = arena_printf(expansion->arena, "%s[%d]", list->path, i);
        struct value *item = copy_value(expansion, sources[i], path);
        list->items[i] = item;
        if (!expand(expansion, item, depth + 1))
            return false;
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool expand_map(struct yaml_expansion *expansion, struct value *map, int depth)
{
    struct yaml_pairs pairs = {.indexes = json_object()};
    bool ok = collect_pairs(expansion, map, depth, &pairs);
    map->count = pairs.count;
    map->items =
        (const struct value **)arena_alloc(expansion->arena, (size_t)map->count, sizeof(void *));
    for (int i = 0; ok && i < map->count; i++) {
        struct yaml_pair pair = pairs.items[i];
        const char *path = arena_printf(expansion->arena, "%s%s%s", map->path,
                                        *map->path ? "." : "", pair.key->text);
        struct value *item = copy_value(expansion, pair.value, path);
        item->key = pair.key->text;
        item->typed_key = pair.key;
        /* A block starts on the line after its key, and an alias's value anywhere before it. */
        item->line = pair.key->line;
        map->items[i] = item;
        ok = expand(expansion, item, depth + 1);
    }
    json_decref(pairs.indexes);
    return ok;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool expand(struct yaml_expansion *expansion, struct value *value, int depth)
{
    struct value location = {.file = value->file, .line = value->line, .path = ""};
    if (!count_value(expansion, &location, depth, strlen(value->text) + strlen(value->path)))
        return false;
    if (value->kind == VALUE_LIST)
        return expand_list(expansion, value, depth);
    if (value->kind == VALUE_MAP)
        return expand_map(expansion, value, depth);
    return true;
}

bool document_parse(struct arena *arena, const char *name, const char *bytes, size_t length,
                    const struct value **root, struct error *error)
{
    if (length > MAX_YAML_BYTES)
        return fail_invalid(error, "%s: a YAML file can have %d MiB at most", name,
                            MAX_YAML_BYTES >> 20);
    const struct value *syntax = NULL;
    const struct value empty = {.kind = VALUE_MAP, .text = "", .file = name, .line = 1};
    if (!parse_events(arena, name, length ? bytes : "", length, &syntax, error))
        return false;
    if (syntax && syntax->kind != VALUE_MAP)
        return value_fail(syntax, error, "expected a map, with lines such as 'key: value'");
    struct yaml_expansion expansion = {.arena = arena, .error = error};
    struct value *map = copy_value(&expansion, syntax ? syntax : &empty, "");
    *root = map;
    return expand(&expansion, map, 0);
}

/* It may be a pipe, as from <(...). A named one that nobody writes to reads as empty. */
static bool read_bytes(const char *path, struct buffer *bytes)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NOCTTY | O_NONBLOCK);
    if (fd < 0)
        return false;
    char chunk[4096];
    ssize_t length = fcntl(fd, F_SETFL, 0);
    while (length >= 0 && bytes->length <= MAX_YAML_BYTES &&
           (length = read(fd, chunk, sizeof chunk)) > 0)
        buffer_append(bytes, chunk, (size_t)length);
    int reason = errno;
    close(fd);
    errno = reason;
    return length >= 0;
}

bool document_read(struct arena *arena, const char *path, const struct value **root,
                   struct error *error)
{
    struct buffer bytes = {0};
    bool ok = read_bytes(path, &bytes);
    if (ok)
        ok = document_parse(arena, path, bytes.data, bytes.length, root, error);
    else
        error_set(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    buffer_free(&bytes);
    return ok;
}

void field_words(struct fields *fields, const char *name, struct strlist *words)
{
    const struct value *value = field_yaml(fields, name);
    struct shell_words split = {0};
    if (!value || !fields_ok(fields))
        return;
    if (value->kind == VALUE_LIST)
        field_strings(fields, name, words);
    else if (value->kind == VALUE_MAP)
        field_fail(fields, name, "a list, or words on a line");
    else if (shell_words_split(fields->arena, value->text, &split))
        strlist_extend(fields->arena, words, &split.words);
    else
        value_error(value, fields->error, "a quote is not closed");
}

static json_t *number_json(const struct value *value)
{
    struct arena arena = {0};
    const char *text = value_python_text(&arena, value);
    errno = 0;
    long long integer = strtoll(text, NULL, 10);
    json_t *json = value->kind == VALUE_INTEGER && errno == 0 ? json_integer(integer)
                   : isfinite(value->number)                  ? json_real(value->number)
                                                              : json_string(text);
    arena_free(&arena);
    return json;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
json_t *value_json(const struct value *value)
{
    json_t *json = NULL;
    switch (value->kind) {
    case VALUE_NULL:
        return json_null();
    case VALUE_BOOLEAN:
        return json_boolean(value->number != 0);
    case VALUE_INTEGER:
    case VALUE_FLOAT:
        return number_json(value);
    case VALUE_STRING:
        return json_text(value->text);
    case VALUE_LIST:
        json = json_array();
        for (int i = 0; i < value->count; i++)
            json_array_append_new(json, value_json(value->items[i]));
        break;
    case VALUE_MAP:
        json = json_object();
        for (int i = 0; i < value->count; i++)
            json_object_set_new(json, value->items[i]->key, value_json(value->items[i]));
        break;
    }
    return json;
}
