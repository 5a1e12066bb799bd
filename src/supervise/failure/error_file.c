#include "supervise/failure/error_file.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

enum {
    LONGEST_FILE = 1024 * 1024
};

const char *error_file_parse(struct arena *arena, const char *json)
{
    json_t *root = json_loads(json, JSON_ALLOW_NUL, NULL);
    const json_t *message = json_object_get(root, "message");
    const char *text = json_get_text(json_object_get(message, "extraInfo"), "py_callstack");
    if (text_is_blank(text))
        text = json_get_text(json_is_object(message) ? message : root, "message");
    text = text_is_blank(text) ? NULL : arena_strdup(arena, text);
    json_decref(root);
    return text;
}

const char *error_file_read(struct arena *arena, const char *path)
{
    const char *json = path ? file_read(arena, path, LONGEST_FILE) : NULL;
    return json ? error_file_parse(arena, json) : NULL;
}

void error_file_pass_on(const char *path, const char *destination, int status, const char *summary)
{
    struct arena arena = {0};
    const char *recorded = path ? file_read(&arena, path, LONGEST_FILE) : NULL;
    json_t *root = recorded ? json_loads(recorded, JSON_ALLOW_NUL, NULL) : NULL;
    if (!root)
        root = json_pack("{s{sos{ss}}}", "message", "message", json_text(summary), "extraInfo",
                         "timestamp", arena_printf(&arena, "%lld", (long long)clock_wall()));
    json_object_set_new(json_object_get(root, "message"), "errorCode", json_integer(status));
    char *json = json_dumps(root, JSON_ENSURE_ASCII);
    if (json)
        file_write(destination, json, true, 0666);
    free(json);
    json_decref(root);
    arena_free(&arena);
}
