#include "base/value.h"

#include "base/text.h"

const struct value *value_get(const struct value *map, const char *key)
{
    for (int i = 0; map && map->kind == VALUE_MAP && i < map->count; i++)
        if (text_equal(map->items[i]->key, key))
            return map->items[i]->kind == VALUE_NULL ? NULL : map->items[i];
    return NULL;
}

void value_error(const struct value *value, struct error *error, const char *format, ...)
{
    struct arena arena = {0};
    va_list arguments;
    va_start(arguments, format);
    const char *message = arena_vprintf(&arena, format, arguments);
    va_end(arguments);
    error_set(error, ERROR_INVALID, "%s:%d: %s%s%s", value->file, value->line, value->path,
              *value->path ? ": " : "", message);
    arena_free(&arena);
}
