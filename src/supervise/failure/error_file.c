#include "supervise/failure/error_file.h"

#include "base/clock.h"
#include "base/files.h"
#include "base/json.h"
#include "base/text.h"

#include <stdlib.h>

enum {
    MAX_FILE_BYTES = 1024 * 1024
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
    const char *json = file_read(arena, path, MAX_FILE_BYTES);
    return json ? error_file_parse(arena, json) : NULL;
}

void error_file_copy(struct file_queue *queue, const char *path, const char *destination)
{
    struct arena arena = {0};
    const char *json = file_read(&arena, path, MAX_FILE_BYTES);
    if (json)
        file_queue_write_file(queue, destination, json, true, 0666);
    arena_free(&arena);
}

struct error_file_task {
    struct arena arena;
    const char *path, *destination, *summary;
    int status;
};

static void run_pass_on(void *context, const void *data, size_t length)
{
    (void)data;
    (void)length;
    struct error_file_task *task = context;
    struct arena *arena = &task->arena;
    const char *recorded = task->path ? file_read(arena, task->path, MAX_FILE_BYTES) : NULL;
    json_t *root = recorded ? json_loads(recorded, JSON_ALLOW_NUL, NULL) : NULL;
    if (!root)
        root =
            json_pack("{s{sos{ss}}}", "message", "message", json_text(task->summary), "extraInfo",
                      "timestamp", arena_printf(arena, "%lld", (long long)clock_wall()));
    json_object_set_new(json_object_get(root, "message"), "errorCode", json_integer(task->status));
    char *json = json_dumps(root, JSON_ENSURE_ASCII);
    if (json)
        file_write(task->destination, json, true, 0666);
    free(json);
    json_decref(root);
    arena_free(arena);
    free(task);
}

void error_file_pass_on(struct file_queue *queue, const char *path, const char *destination,
                        int status, const char *summary)
{
    struct error_file_task *task = xcalloc(1, sizeof *task);
    task->path = path ? arena_strdup(&task->arena, path) : NULL;
    task->destination = arena_strdup(&task->arena, destination);
    task->summary = arena_strdup(&task->arena, summary);
    task->status = status;
    file_queue_add(queue, run_pass_on, task, NULL, 0);
}
