#include "testing.h"

#include "scratch.h"

#include "base/buffer.h"
#include "base/json.h"
#include "job/query.h"
#include "supervise/output/log_index.h"

#include <fcntl.h>
#include <sodium.h>
#include <stdio.h>

static uv_loop_t loop;
static struct file_queue *writes, *reads;
static struct job_spec spec = {.name = "me", .temp_dir = "temp"};
static const struct job_dirs dirs = {.logs = ".", .own = "own"};

static struct log_index *open_index(int workers)
{
    spec.workers = workers;
    uv_loop_init(&loop);
    writes = file_queue_open(&loop, (struct file_queue_options){.limits = file_queue_defaults});
    reads = file_queue_open(&loop, (struct file_queue_options){.limits = file_queue_defaults});
    return log_index_new(&loop, &spec, &dirs, writes, reads);
}

static void store_response(void *context, json_t *response)
{
    *(json_t **)context = response;
}

static json_t *query(struct log_index *index, json_t *request)
{
    json_t *response = NULL;
    log_index_query(index, request, store_response, (void *)&response);
    while (!response)
        uv_run(&loop, UV_RUN_ONCE);
    assert_in_range(json_dumpb(response, NULL, 0, JSON_COMPACT), 1, MAX_QUERY_REPLY_BYTES);
    json_decref(request);
    return response;
}

/* A listing waits for the writes, unless a busy machine makes them late. */
static json_t *list(struct log_index *index)
{
    for (;;) {
        json_t *response = query(index, NULL);
        if (json_is_false(json_object_get(response, "stalled")))
            return response;
        json_decref(response);
    }
}

static void close_index(struct log_index *index)
{
    json_decref(list(index));
    assert_true(log_index_close(index) && file_queue_close(writes) && file_queue_close(reads));
    log_index_free(index);
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
}

/* Returns the offset at which the bytes begin. */
static int64_t fetch(struct log_index *index, int id, int offset, int length, struct buffer *out)
{
    json_decref(list(index));
    json_t *response = query(index, json_pack("{s{s[[iii]]}}", "read", "me", id, offset, length));
    const json_t *data = json_array_get(json_object_get(response, "data"), 0);
    const char *text = json_string_value(json_array_get(data, 2));
    int64_t from = json_integer_value(json_array_get(data, 1));
    assert_non_null(text);
    out->length = 0;
    unsigned char *bytes = (unsigned char *)buffer_extend(out, (size_t)length);
    assert_int_equal(sodium_base642bin(bytes, (size_t)length, text, strlen(text), NULL,
                                       &out->length, NULL, sodium_base64_VARIANT_ORIGINAL),
                     0);
    json_decref(response);
    return from;
}

static struct logfile *open_log(struct log_index *index, const char *path, int attempt, int rank)
{
    return log_index_open(
        index,
        (struct log_request){.attempt = attempt, .rank = rank, .name = "rank", .path = path});
}

static void check_a_read(struct log_index *index, int id, const struct buffer *written,
                         uint64_t *seed)
{
    enum {
        SEGMENT = LOG_MAX_ATTEMPT_BYTES / (4 * MAX_WORKERS)
    };
    struct buffer got = {0};
    int size = (int)written->length, offset = (int)pick(seed, (unsigned)size);
    int length = 1 + (int)pick(seed, 50000);
    int first = id % 2 ? 0 : ((size - 1) / SEGMENT - 1) * SEGMENT;
    int from = offset > first ? offset : first,
        to = offset + length < size ? offset + length : size;
    assert_int_equal(fetch(index, id, offset, length, &got), from);
    assert_int_equal(got.length, to > from ? to - from : 0);
    assert_memory_equal(got.data, written->data + from, got.length);
    buffer_free(&got);
}

/* Odd attempts append to one plain log, and even ones each have a rotating log. */
TEST(what_is_read_is_what_was_written_there)
{
    uint64_t seed = 1;
    struct log_index *index = open_index(MAX_WORKERS);
    struct buffer written[12] = {0};
    for (int attempt = 0; attempt < (int)COUNT_OF(written); attempt++) {
        struct logfile *log = open_log(index, attempt % 2 ? "log" : NULL, attempt, 0);
        for (int i = 0; i < 20; i++) {
            size_t length = 1 + pick(&seed, 9000);
            char *bytes = buffer_extend(&written[attempt], length);
            for (size_t j = 0; j < length; j++)
                bytes[j] = (char)pick(&seed, 256);
            logfile_write(log, bytes, length);
            int earlier = (int)pick(&seed, (unsigned)attempt + 1);
            check_a_read(index, attempt, &written[attempt], &seed);
            check_a_read(index, earlier, &written[earlier], &seed);
        }
        logfile_close(log);
    }
    for (size_t i = 0; i < COUNT_OF(written); i++)
        buffer_free(&written[i]);
    close_index(index);
}

TEST(a_silent_stream_gets_its_file_once_all_workers_have_started)
{
    struct log_index *index = open_index(1);
    struct logfile *log = open_log(index, NULL, 0, 0);
    json_decref(list(index));
    assert_int_equal(access("own", F_OK), -1);
    log_index_begin_attempt(index, 0);
    logfile_close(log);
    close_index(index);
    assert_int_equal(access("own/output.0/rank0.log", F_OK), 0);
}

TEST(a_server_that_starts_again_continues_its_log)
{
    struct log_index *index = open_index(2);
    struct buffer got = {0};
    for (int rank = 0; rank < 2; rank++) {
        for (int start = 0; start < 2; start++) {
            struct logfile *log = open_log(index, rank ? NULL : "log", 0, rank);
            logfile_write(log, start ? "two" : "one ", start ? 3 : 4);
            logfile_close(log);
        }
        fetch(index, rank, 0, 100, &got);
        assert_memory_equal(got.data, "one two", 7);
    }

    /* Another file in its place is not the worker's. */
    assert_true(file_write("other", "a secret", true, 0600) && rename("other", "log") == 0);
    assert_int_equal(fetch(index, 0, 0, 100, &got), 7);
    assert_int_equal(got.length, 0);
    buffer_free(&got);
    close_index(index);
}

TEST(many_restarts_leave_only_the_latest_and_responses_stay_small)
{
    struct log_index *index = open_index(2);
    struct buffer got = {0};
    for (int attempt = 0; attempt < 10000; attempt++) {
        for (int rank = 0; rank < 2; rank++) {
            struct logfile *log = open_log(index, attempt == 0 ? NULL : "log", attempt, rank);
            logfile_write(log, "line\n", 5);
            logfile_close(log);
        }
    }
    json_t *response = list(index);
    assert_true(json_get_int(response, "oldest") > 0 &&
                json_is_true(json_object_get(response, "more")));
    assert_int_equal(fetch(index, 0, 0, 5, &got), 5);
    assert_int_equal(access("own/output.0/rank0.log", F_OK), -1);
    assert_int_equal(fetch(index, 19000, 0, 9999, &got), 0);
    assert_int_equal(got.length, 5);
    json_decref(response);
    buffer_free(&got);
    close_index(index);
}

TEST(the_oldest_rotating_logs_are_removed_when_all_are_too_large)
{
    static const char block[2 * LOG_MAX_SEGMENT_BYTES];
    enum {
        KEPT = LOG_MAX_ATTEMPT_BYTES / sizeof block
    };
    struct arena arena = {0};
    struct log_index *index = open_index(1);
    for (int attempt = 0; attempt <= KEPT + 2; attempt++) {
        struct logfile *log = open_log(index, NULL, attempt, 0);
        log_index_begin_attempt(index, attempt);
        logfile_write(log, block, sizeof block);
        logfile_close(log);
        json_t *response = list(index);
        assert_int_equal(json_is_true(json_object_get(response, "removed")), attempt > KEPT);
        json_decref(response);
    }
    for (int attempt = 0; attempt <= KEPT + 2; attempt++)
        assert_int_equal(dir_list(&arena, arena_printf(&arena, "own/output.%d", attempt)).count,
                         attempt < 2 ? 0 : 3);
    close_index(index);
    arena_free(&arena);
}

TEST(the_oldest_finished_jobs_lose_their_output_and_nothing_else)
{
    struct arena arena = {0};
    static const char *const files[] = {"events.jsonl", "output.txt", "output.0/rank0.log",
                                        "attempt_0/0/stdout.log"};
    for (int job = 0; job < 5; job++) {
        assert_true(dir_make(arena_printf(&arena, "1-%d-abcdef/output.0", job), 0700) &&
                    dir_make(arena_printf(&arena, "1-%d-abcdef/attempt_0/0", job), 0700));
        for (size_t i = 0; i < COUNT_OF(files); i++)
            assert_true(file_write(arena_printf(&arena, "1-%d-abcdef/%s", job, files[i]), "12345",
                                   true, 0600));
    }
    int running = open("1-1-abcdef/lock", O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    assert_int_equal(fcntl(running, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}), 0);
    dirs_trim_output(".", 25);
    for (int job = 0; job < 5; job++)
        for (size_t i = 0; i < COUNT_OF(files); i++)
            assert_int_equal(access(arena_printf(&arena, "1-%d-abcdef/%s", job, files[i]), F_OK) ==
                                 0,
                             i < 2 || job == 1 || job >= 3);
    close(running);
    arena_free(&arena);
}

TEST(a_greedy_request_gets_a_bounded_response)
{
    static const char block[LOG_QUERY_MAX_BYTES];
    struct log_index *index = open_index(1);
    struct logfile *log = open_log(index, "log", 0, 0);
    logfile_write(log, block, sizeof block);
    logfile_close(log);
    json_decref(list(index));
    json_t *requests = json_pack("[[iii]]", 0, 0, INT_MAX);
    for (int i = 0; i < 5000; i++)
        json_array_append_new(requests, json_pack("[iii]", 0, i, 1024));
    json_t *response = query(index, json_pack("{s{so}}", "read", "me", requests));
    assert_int_equal(json_array_size(json_object_get(response, "data")),
                     LOG_QUERY_MAX_BYTES / 1024);
    json_decref(response);
    close_index(index);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(what_is_read_is_what_was_written_there),
        TEST_WITH_DIR(a_silent_stream_gets_its_file_once_all_workers_have_started),
        TEST_WITH_DIR(a_server_that_starts_again_continues_its_log),
        TEST_WITH_DIR(many_restarts_leave_only_the_latest_and_responses_stay_small),
        TEST_WITH_DIR(the_oldest_rotating_logs_are_removed_when_all_are_too_large),
        TEST_WITH_DIR(the_oldest_finished_jobs_lose_their_output_and_nothing_else),
        TEST_WITH_DIR(a_greedy_request_gets_a_bounded_response),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
