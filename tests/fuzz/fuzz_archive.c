/* Questions from the network about a node's output. */
#include "fuzzing.h"

#include "job/query.h"
#include "supervise/output/log_index.h"

static void check(void *context, json_t *answer)
{
    require(answer && json_dumpb(answer, NULL, 0, JSON_COMPACT) < MAX_QUERY_REPLY_BYTES);
    json_decref(answer);
    *(bool *)context = true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const char output[TAIL_SIZE + 100];
    static struct file_queue *queue; /* which stays idle, since no stream has a log */
    if (!queue)
        queue = file_queue_open(uv_default_loop(),
                                (struct file_queue_options){.limits = file_queue_defaults});
    struct log_index *archive = log_index_new("a", queue, queue);
    struct stream streams[3] = {0};
    for (int i = 0; i < 3; i++) {
        log_index_add(archive, &streams[i], (struct log_index_label){0, i, "rank", CHANNEL_STDOUT});
        if (i > 0)
            tail_add(&streams[i].tail, output, sizeof output);
    }
    log_index_retire(archive, &streams[1]);

    /* Chance would rarely spell a question, so the input also fills in one of each kind. */
    struct arena arena = {0};
    const char *text = as_text(&arena, data, size);
    const char *questions[] = {text, arena_printf(&arena, "{\"list\":{\"a\":%s}}", text),
                               arena_printf(&arena, "{\"read\":{\"a\":[[%s]]}}", text)};
    for (size_t i = 0; i < COUNT_OF(questions); i++) {
        json_t *question = json_loads(questions[i], 0, NULL);
        bool is_answered = false;
        log_index_query(archive, question, check, &is_answered);
        require(is_answered);
        json_decref(question);
    }
    for (int i = 0; i < 3; i++)
        tail_free(&streams[i].tail);
    log_index_free(archive);
    arena_free(&arena);
    return 0;
}
