/* Gives each value of the syntax its place: aliases are written out, and maps are merged. */
#include "submit/yaml/document.h"

#include "base/buffer.h"
#include "submit/shell_words.h"
#include "submit/yaml/syntax.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

struct expansion {
    struct arena *arena;
    int values;
    size_t bytes;
    struct error *error;
};

struct pair {
    const struct value *key, *value;
};

struct pairs {
    struct buffer items;
    json_t *places; /* of each key in `items` */
};

/* A few lines of aliases can stand for billions of values. */
static bool charge(struct expansion *expansion, const struct value *source, int depth, size_t bytes)
{
    expansion->bytes += bytes;
    if (depth > DEEPEST_NESTING)
        return value_refuse(source, expansion->error, "lists and maps can nest %d deep at most",
                            DEEPEST_NESTING);
    if (++expansion->values > MAX_VALUES || expansion->bytes > MAX_EXPANSION)
        return value_refuse(source, expansion->error,
                            "with its aliases written out, a file can have "
                            "%d keys and values, and %d MiB, at most",
                            MAX_VALUES, MAX_EXPANSION >> 20);
    return true;
}

static void put_pair(struct pairs *pairs, struct pair pair)
{
    json_t *place = json_object_get(pairs->places, pair.key->text);
    if (place) {
        ((struct pair *)pairs->items.data)[json_integer_value(place)] = pair;
        return;
    }
    size_t count = pairs->items.length / sizeof pair;
    json_object_set_new_nocheck(pairs->places, pair.key->text, json_integer((json_int_t)count));
    buffer_append(&pairs->items, &pair, sizeof pair);
}

static bool gather(struct expansion *expansion, const struct value *map, int depth,
                   struct pairs *pairs);

/* Of several maps the first wins, so it is gathered last. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool merge(struct expansion *expansion, struct pair pair, int depth, struct pairs *pairs)
{
    bool is_list = pair.value->kind == VALUE_LIST;
    for (int i = is_list ? pair.value->count - 1 : 0; i >= 0; i--) {
        const struct value *map = is_list ? pair.value->items[i] : pair.value;
        if (map->kind != VALUE_MAP)
            return value_refuse(pair.key, expansion->error, "'<<' takes a map or a list of maps");
        if (!charge(expansion, pair.key, depth, 0) || !gather(expansion, map, depth + 1, pairs))
            return false;
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool gather(struct expansion *expansion, const struct value *map, int depth,
                   struct pairs *pairs)
{
    for (int i = 0; i < map->count; i += 2) {
        struct pair pair = {map->items[i], map->items[i + 1]};
        if (syntax_is_merge(pair.key) && !merge(expansion, pair, depth, pairs))
            return false;
    }
    for (int i = 0; i < map->count; i += 2) {
        struct pair pair = {map->items[i], map->items[i + 1]};
        if (pair.key->kind == VALUE_LIST || pair.key->kind == VALUE_MAP)
            return value_refuse(pair.key, expansion->error, "a key cannot be a list or a map");
        if (!charge(expansion, pair.key, depth, strlen(pair.key->text)))
            return false;
        if (!syntax_is_merge(pair.key))
            put_pair(pairs, pair);
    }
    return true;
}

static struct value *copy(struct expansion *expansion, const struct value *source, const char *path)
{
    struct value *value = arena_alloc(expansion->arena, 1, sizeof *value);
    *value = *source;
    value->path = path;
    return value;
}

static bool expand(struct expansion *expansion, struct value *value, int depth);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool expand_list(struct expansion *expansion, struct value *list, int depth)
{
    const struct value **sources = list->items;
    list->items =
        (const struct value **)arena_alloc(expansion->arena, (size_t)list->count, sizeof(void *));
    for (int i = 0; i < list->count; i++) {
        const char *path = arena_printf(expansion->arena, "%s[%d]", list->path, i);
        struct value *item = copy(expansion, sources[i], path);
        list->items[i] = item;
        if (!expand(expansion, item, depth + 1))
            return false;
    }
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool expand_map(struct expansion *expansion, struct value *map, int depth)
{
    struct pairs pairs = {.places = json_object()};
    bool is_sound = gather(expansion, map, depth, &pairs);
    map->count = (int)(pairs.items.length / sizeof(struct pair));
    map->items =
        (const struct value **)arena_alloc(expansion->arena, (size_t)map->count, sizeof(void *));
    for (int i = 0; is_sound && i < map->count; i++) {
        struct pair pair = ((struct pair *)pairs.items.data)[i];
        const char *path = arena_printf(expansion->arena, "%s%s%s", map->path,
                                        *map->path ? "." : "", pair.key->text);
        struct value *item = copy(expansion, pair.value, path);
        item->key = pair.key->text;
        item->typed_key = pair.key;
        /* A block starts on the line after its key, and an alias's value anywhere before it. */
        item->line = pair.key->line;
        map->items[i] = item;
        is_sound = expand(expansion, item, depth + 1);
    }
    json_decref(pairs.places);
    buffer_free(&pairs.items);
    return is_sound;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool expand(struct expansion *expansion, struct value *value, int depth)
{
    struct value place = {.file = value->file, .line = value->line, .path = ""};
    if (!charge(expansion, &place, depth, strlen(value->text) + strlen(value->path)))
        return false;
    if (value->kind == VALUE_LIST)
        return expand_list(expansion, value, depth);
    return value->kind != VALUE_MAP || expand_map(expansion, value, depth);
}

bool document_parse(struct arena *arena, const char *name, const char *bytes, size_t length,
                    const struct value **root, struct error *error)
{
    if (length > MAX_DOCUMENT)
        return fail_invalid(error, "%s: a YAML file can have %d MiB at most", name,
                            MAX_DOCUMENT >> 20);
    const struct value *syntax, empty = {.kind = VALUE_MAP, .text = "", .file = name, .line = 1};
    if (!syntax_parse(arena, name, length ? bytes : "", length, &syntax, error))
        return false;
    if (syntax && syntax->kind != VALUE_MAP)
        return value_refuse(syntax, error, "expected a map, with lines such as 'key: value'");
    struct expansion expansion = {.arena = arena, .error = error};
    struct value *map = copy(&expansion, syntax ? syntax : &empty, "");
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
    while (length >= 0 && bytes->length <= MAX_DOCUMENT &&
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
    bool is_read = read_bytes(path, &bytes)
                       ? document_parse(arena, path, bytes.data, bytes.length, root, error)
                       : fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    buffer_free(&bytes);
    return is_read;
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
