/* What kubectl may print, and a bundle of a job's files. */
#include "fuzzing.h"

#include "base/text.h"
#include "submit/kubernetes/bundle.h"
#include "submit/kubernetes/survey.h"
#include "submit/kubernetes/transcript.h"

#include <string.h>

#define METADATA                                                \
    "\"metadata\":{\"labels\":{\"longboat/first-node\":\"1\"}," \
    "\"annotations\":{\"batch.kubernetes.io/job-completion-index\":\"0\"}}"

static void read_list(const char *text)
{
    const struct survey_terms terms = {{.nodes = 3, .min_nodes = 3}, true};
    json_t *list = json_loads(text, JSON_ALLOW_NUL, NULL);
    struct survey survey;
    survey_read(&survey, list, &terms);
    kube_latest_event(&survey.arena, list);
    require(survey.status >= 0 && survey.status <= 255);
    for (int i = 0; i < survey.pod_count; i++)
        require(survey.pods[i].node >= 0 && survey.pods[i].node < terms.topology.nodes);
    survey_free(&survey);
    json_decref(list);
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
    struct transcript transcript = {0};
    for (size_t i = 0, second = 0; i < size; i++) {
        second += text[i] % 8 == 0 && second < 59;
        buffer_printf(&log, "2024-01-02T03:04:%02zu.5Z %d\n", second, text[i]);
        buffer_printf(&expected, "%d\n", text[i]);
    }
    const char *whole = buffer_text(&log);
    transcript_feed(&transcript, whole, log.length * (unsigned char)text[0] / 255, collect, &shown);
    const char *again = whole;
    while (*again && strncmp(again, transcript.second, strcspn(transcript.second, "Z")) != 0)
        again = strchr(again, '\n') + 1;
    transcript_resume(&transcript);
    transcript_feed(&transcript, again, strlen(again), collect, &shown);
    require(text_equal(buffer_text(&shown), buffer_text(&expected)));
    transcript_feed(&transcript, text, size, collect, &shown);
    transcript_end(&transcript, collect, &shown);
    buffer_free(&log);
    buffer_free(&expected);
    buffer_free(&shown);
}

static bool check_file(const void *end, const struct bundled_file *file, struct error *error)
{
    (void)error;
    require(file->bytes + file->size <= (const char *)end);
    require(*file->name != '/' && !text_starts(file->name, "../") && !strstr(file->name, "/../"));
    return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    struct buffer bundle = {0};
    char *text = arena_alloc(&arena, size + 1, 1);
    if (size > 0)
        memcpy(text, data, size);
    read_list(text);
    read_as_parts_of_a_list(&arena, text);
    break_a_log(text, size);
    buffer_append(&bundle, "longboat-files 1", sizeof "longboat-files 1");
    buffer_append(&bundle, text, size);
    for (const char *version = "12"; *version; version++) {
        bundle.data[strlen("longboat-files ")] = *version;
        bundle_read(bundle.data, bundle.length, check_file, bundle.data + bundle.length,
                    &(struct error){0});
    }
    buffer_free(&bundle);
    arena_free(&arena);
    return 0;
}
