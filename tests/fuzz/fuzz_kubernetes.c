/* What kubectl may print. */
#include "fuzzing.h"

#include "base/text.h"
#include "submit/kubernetes/job_state.h"
#include "submit/kubernetes/pod_log_cursor.h"

#include <string.h>

#define METADATA                                                \
    "\"metadata\":{\"labels\":{\"longboat/first-node\":\"1\"}," \
    "\"annotations\":{\"batch.kubernetes.io/job-completion-index\":\"0\"}}"

static void read_list(const char *text)
{
    const struct topology topology = {.nodes = 3, .min_nodes = 3};
    struct arena arena = {0};
    json_t *list = json_loads(text, JSON_ALLOW_NUL, NULL);
    struct kube_state state = kube_state_from_json(&arena, list, &topology, true);
    kube_latest_event(&arena, list);
    require(state.status >= 0 && state.status <= 255);
    for (int i = 0; i < state.pod_count; i++)
        require(state.pods[i].node >= 0 && state.pods[i].node < topology.nodes);
    json_decref(list);
    arena_free(&arena);
}

static void read_as_parts_of_a_list(struct arena *arena, const char *text)
{
    read_list(arena_printf(arena,
                           "{\"items\":[{\"kind\":\"Pod\"," METADATA ",\"status\":{"
                           "\"containerStatuses\":[{\"name\":\"longboat\",\"state\":{"
                           "\"terminated\":{\"exitCode\":1,\"message\":\"%s\"}}}]}}]}",
                           text));
    read_list(arena_printf(arena,
                           "{\"items\":[{\"kind\":\"Job\"," METADATA ",\"spec\":{"
                           "\"completions\":9},\"status\":{\"failedIndexes\":\"%s\"}}]}",
                           text));
}

static void collect(void *shown, bool is_message, const char *bytes, size_t length)
{
    (void)is_message;
    buffer_append(shown, bytes, length);
}

/* A log that breaks off at any byte, and is sent again from its second, is shown once. */
static void break_a_log(const char *text, size_t size)
{
    struct buffer log = {0}, expected = {0}, shown = {0};
    struct pod_log_cursor cursor = {.on_line = collect, .context = &shown};
    for (size_t i = 0, second = 0; i < size; i++) {
        second += text[i] % 8 == 0 && second < 59;
        buffer_printf(&log, "2024-01-02T03:04:%02zu.5Z %d\n", second, text[i]);
        buffer_printf(&expected, "%d\n", text[i]);
    }
    const char *whole = buffer_text(&log);
    pod_log_cursor_feed(&cursor, whole, log.length * (unsigned char)text[0] / 255);
    const char *again = whole;
    while (*again && strncmp(again, cursor.second, strcspn(cursor.second, "Z")) != 0)
        again = strchr(again, '\n') + 1;
    pod_log_cursor_resume(&cursor);
    pod_log_cursor_feed(&cursor, again, strlen(again));
    require(text_equal(buffer_text(&shown), buffer_text(&expected)));
    pod_log_cursor_feed(&cursor, text, size);
    pod_log_cursor_finish(&cursor);
    buffer_free(&log);
    buffer_free(&expected);
    buffer_free(&shown);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    char *text = arena_alloc(&arena, size + 1, 1);
    if (size > 0)
        memcpy(text, data, size);
    read_list(text);
    read_as_parts_of_a_list(&arena, text);
    break_a_log(text, size);
    arena_free(&arena);
    return 0;
}
