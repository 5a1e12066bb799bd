#include "testing.h"

#include "scratch.h"

#include "base/buffer.h"
#include "base/json.h"
#include "job/query.h"
#include "supervise/output/log_index.h"

#include <sodium.h>
#include <stdio.h>

static uv_loop_t loop;
static struct file_queue *writes, *reads;

static struct log_index *open_archive(void)
{
    uv_loop_init(&loop);
    writes = file_queue_open(&loop, (struct file_queue_options){.limits = file_queue_defaults});
    reads = file_queue_open(&loop, (struct file_queue_options){.limits = file_queue_defaults});
    return log_index_new("me", writes, reads);
}

static void close_archive(struct log_index *archive)
{
    assert_true(file_queue_close(writes) && file_queue_close(reads));
    log_index_free(archive);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
}

static void await_writes(void)
{
    while (!file_queue_wait(writes, 1000))
        continue;
}

static void take_answer(void *context, json_t *answer)
{
    *(json_t **)context = answer;
}

static json_t *ask(struct log_index *archive, json_t *question)
{
    json_t *answer = NULL;
    await_writes();
    log_index_query(archive, question, take_answer, (void *)&answer);
    while (!answer)
        uv_run(&loop, UV_RUN_ONCE);
    assert_in_range(json_dumpb(answer, NULL, 0, JSON_COMPACT), 1, MAX_QUERY_REPLY_BYTES);
    json_decref(question);
    return answer;
}

/* Returns the offset at which the bytes begin. */
static int64_t fetch(struct log_index *archive, int number, int offset, int length,
                     struct buffer *out)
{
    json_t *answer = ask(archive, json_pack("{s{s[[iii]]}}", "read", "me", number, offset, length));
    const json_t *part = json_array_get(json_object_get(answer, "parts"), 0);
    const char *text = json_string_value(json_array_get(part, 2));
    int64_t from = json_integer_value(json_array_get(part, 1));
    assert_non_null(text);
    out->length = 0;
    unsigned char *bytes = (unsigned char *)buffer_extend(out, (size_t)length);
    assert_int_equal(sodium_base642bin(bytes, (size_t)length, text, strlen(text), NULL,
                                       &out->length, NULL, sodium_base64_VARIANT_ORIGINAL),
                     0);
    json_decref(answer);
    return from;
}

static void add(struct log_index *archive, struct stream *stream, const char *path, int attempt,
                int rank)
{
    *stream = (struct stream){0};
    stream->log = logfile_open(writes, path, false, 0600);
    log_index_add(archive, stream, (struct log_index_label){attempt, rank, "rank", CHANNEL_STDOUT});
}

static void put(struct stream *stream, const char *data, size_t length)
{
    logfile_write(stream->log, data, length);
    tail_add(&stream->tail, data, length);
}

static void retire(struct log_index *archive, struct stream *stream)
{
    log_index_retire(archive, stream);
    logfile_close(stream->log);
    tail_free(&stream->tail);
}

static void check_a_read(struct log_index *archive, int number, const struct buffer *written,
                         bool has_file, uint64_t *seed)
{
    struct buffer got = {0};
    int size = (int)written->length, offset = (int)pick(seed, (unsigned)size);
    int length = 1 + (int)pick(seed, 50000);
    int first = has_file || size < TAIL_SIZE ? 0 : size - TAIL_SIZE;
    int from = offset > first ? offset : first;
    assert_int_equal(fetch(archive, number, offset, length, &got), from);
    assert_int_equal(got.length, length < size - from ? length : size - from);
    assert_memory_equal(got.data, written->data + from, got.length);
    buffer_free(&got);
}

TEST(what_is_read_is_what_was_written_there)
{
    uint64_t seed = 1;
    struct log_index *archive = open_archive();
    struct buffer written[12] = {0};
    for (int attempt = 0; attempt < (int)COUNT_OF(written); attempt++) {
        struct stream stream;
        add(archive, &stream, attempt % 2 ? "log" : NULL, attempt, 0);
        for (int i = 0; i < 20; i++) {
            size_t length = 1 + pick(&seed, 9000);
            char *bytes = buffer_extend(&written[attempt], length);
            for (size_t j = 0; j < length; j++)
                bytes[j] = (char)pick(&seed, 256);
            put(&stream, bytes, length);
            int earlier = (int)pick(&seed, (unsigned)attempt + 1);
            check_a_read(archive, attempt, &written[attempt], attempt % 2, &seed);
            check_a_read(archive, earlier, &written[earlier], earlier % 2, &seed);
        }
        retire(archive, &stream);
    }
    for (size_t i = 0; i < COUNT_OF(written); i++)
        buffer_free(&written[i]);
    close_archive(archive);
}

TEST(a_server_that_starts_again_carries_on_its_piece)
{
    struct log_index *archive = open_archive();
    struct stream server, trainer;
    struct buffer got = {0};
    add(archive, &server, "log", 0, 1);
    add(archive, &trainer, NULL, 0, 0);
    put(&server, "one ", 4);
    retire(archive, &server);
    add(archive, &server, "log", 0, 1);
    put(&server, "two", 3);
    fetch(archive, 0, 0, 100, &got);
    assert_memory_equal(got.data, "one two", 7);

    /* Another file in its place is not the worker's. */
    assert_true(file_write("other", "a secret", true, 0600) && rename("other", "log") == 0);
    assert_int_equal(fetch(archive, 0, 0, 100, &got), 7);
    assert_int_equal(got.length, 0);
    retire(archive, &trainer);
    retire(archive, &server);
    buffer_free(&got);
    close_archive(archive);
}

TEST(many_restarts_leave_only_the_latest_and_answers_stay_small)
{
    static const char line[2000];
    struct log_index *archive = open_archive();
    struct stream streams[2];
    struct buffer got = {0};
    for (int attempt = 0; attempt < 10000; attempt++) {
        for (int rank = 0; rank < 2; rank++) {
            add(archive, &streams[rank], NULL, attempt, rank);
            put(&streams[rank], line, sizeof line);
        }
        retire(archive, &streams[1]);
        retire(archive, &streams[0]);
    }
    json_t *list = ask(archive, NULL);
    int oldest = json_get_int(list, "oldest");
    assert_true(oldest > 0 && json_is_true(json_object_get(list, "more")));
    assert_int_equal(fetch(archive, oldest, 0, 9999, &got), sizeof line);
    assert_int_equal(fetch(archive, 19000, 0, 9999, &got), 0);
    assert_int_equal(got.length, sizeof line);
    json_decref(list);
    buffer_free(&got);
    close_archive(archive);
}

TEST(a_greedy_question_gets_a_bounded_answer)
{
    static const char block[LOG_INDEX_MAX_BYTES];
    struct log_index *archive = open_archive();
    struct stream stream;
    add(archive, &stream, "log", 0, 0);
    put(&stream, block, sizeof block);
    json_t *requests = json_pack("[[iii]]", 0, 0, INT_MAX);
    for (int i = 0; i < 5000; i++)
        json_array_append_new(requests, json_pack("[iii]", 0, i, 1024));
    json_t *answer = ask(archive, json_pack("{s{so}}", "read", "me", requests));
    assert_int_equal(json_array_size(json_object_get(answer, "parts")), LOG_INDEX_MAX_BYTES / 1024);
    json_decref(answer);
    retire(archive, &stream);
    close_archive(archive);
}

TEST(tails_are_left_behind_only_for_a_follower)
{
    struct arena arena = {0};
    struct log_index *archive = open_archive();
    struct stream stream;
    add(archive, &stream, NULL, 4, 7);
    put(&stream, "bye\n", 4);
    retire(archive, &stream);
    log_index_flush_tails(archive, ".");
    await_writes();
    assert_int_equal(dir_list(&arena, ".").count, 0);
    json_decref(ask(archive, json_pack("{sb}", "following", true)));
    log_index_flush_tails(archive, ".");
    await_writes();
    assert_string_equal(file_read(&arena, "tail.4.7.0.0.log", 99), "bye\n");
    close_archive(archive);
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(what_is_read_is_what_was_written_there),
        TEST_WITH_DIR(a_server_that_starts_again_carries_on_its_piece),
        cmocka_unit_test(many_restarts_leave_only_the_latest_and_answers_stay_small),
        TEST_WITH_DIR(a_greedy_question_gets_a_bounded_answer),
        TEST_WITH_DIR(tails_are_left_behind_only_for_a_follower),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
