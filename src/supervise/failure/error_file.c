#include "supervise/failure/error_file.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

enum {
    MAX_FILE = 1024 * 1024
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
    const char *json = file_read(arena, path, MAX_FILE);
    return json ? error_file_parse(arena, json) : NULL;
}

void error_file_copy(struct file_queue *queue, const char *path, const char *destination)
{
    struct arena arena = {0};
    const char *json = file_read(&arena, path, MAX_FILE);
    if (json)
        file_queue_write_file(queue, destination, json, true, 0666);
    arena_free(&arena);
}

struct passing {
    struct arena arena;
    const char *path, *destination, *summary;
    int status;
};

static void pass_on(void *context, const void *data, size_t length)
{
    (void)data, (void)length;
    struct passing *passing = context;
    struct arena *arena = &passing->arena;
    const char *recorded = passing->path ? file_read(arena, passing->path, MAX_FILE) : NULL;
    json_t *root = recorded ? json_loads(recorded, JSON_ALLOW_NUL, NULL) : NULL;
    if (!root)
        root = json_pack("{s{sos{ss}}}", "message", "message", json_text(passing->summary),
                         "extraInfo", "timestamp",
                         arena_printf(arena, "%lld", (long long)clock_wall()));
    json_object_set_new(json_object_get(root, "message"), "errorCode",
                        json_integer(passing->status));
    char *json = json_dumps(root, JSON_ENSURE_ASCII);
    if (json)
        file_write(passing->destination, json, true, 0666);
    free(json);
    json_decref(root);
    arena_free(arena);
    free(passing);
}

void error_file_pass_on(struct file_queue *queue, const char *path, const char *destination,
                        int status, const char *summary)
{
    struct passing *passing = xcalloc(1, sizeof *passing);
    passing->path = path ? arena_strdup(&passing->arena, path) : NULL;
    passing->destination = arena_strdup(&passing->arena, destination);
    passing->summary = arena_strdup(&passing->arena, summary);
    passing->status = status;
    file_queue_add(queue, pass_on, passing, NULL, 0);
}
