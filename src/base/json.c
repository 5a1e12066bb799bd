#include "base/json.h"

#include "base/text.h"

#include <stdlib.h>

json_t *json_text(const char *text)
{
    if (!text)
        return json_null();
    struct arena arena = {0};
    json_t *string = json_string_nocheck(text_as_utf8(&arena, text));
    arena_free(&arena);
    return string;
}

const char *json_finish(json_t *json, struct arena *arena)
{
    char *dumped = json ? json_dumps(json, JSON_COMPACT) : NULL;
    const char *text = arena_strdup(arena, dumped ? dumped : "");
    free(dumped);
    json_decref(json);
    return text;
}

const char *json_get_text(const json_t *object, const char *key)
{
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

int json_get_int(const json_t *object, const char *key)
{
    return (int)json_integer_value(json_object_get(object, key));
}
