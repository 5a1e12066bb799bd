#include "submit/yaml/document.h"

#include "base/text.h"

#include <errno.h>
#include <math.h>
#include <stdlib.h>

const struct value *value_get(const struct value *map, const char *key)
{
    for (int i = 0; map && map->kind == VALUE_MAP && i < map->count; i++)
        if (text_equal(map->items[i]->key, key))
            return map->items[i]->kind == VALUE_NULL ? NULL : map->items[i];
    return NULL;
}

void value_complain(const struct value *value, struct error *error, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *complaint = arena_vprintf(&arena, format, arguments);
    va_end(arguments);
    error_set(error, ERROR_INVALID, "%s:%d: %s%s%s", value->file, value->line, value->path,
              *value->path ? ": " : "", complaint);
    arena_free(&arena);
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
