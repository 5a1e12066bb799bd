/* Plain and rotating logs, and the file queue that writes them. */
#include "testing.h"

#include "scratch.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "observe/log_segments.h"
#include "observe/logfile.h"

#include <semaphore.h>
#include <string.h>
#include <sys/stat.h>

enum {
    HOUR = 3600000,
    MIB = 1 << 20,
    SEGMENT = 1000,
};

static uv_loop_t loop;
static struct arena arena;
static struct buffer messages, sent;
static sem_t has_blocked, may_return;

static void on_message(void *context, const char *text, size_t length)
{
    buffer_append(context, text, length);
}

static struct file_queue *open_queue(millis timeout, struct file_queue *leader)
{
    if (!leader) {
        uv_loop_init(&loop);
        sem_init(&has_blocked, 0, 0);
        sem_init(&may_return, 0, 0);
        log_set_handler(on_message, &messages);
    }
    struct file_queue_limits limits = {.throttle_bytes = 1000,
                                       .max_bytes = 100000,
                                       .throttle_time = timeout,
                                       .late_after = timeout,
                                       .hung_after = timeout};
    return file_queue_open(
        &loop, (struct file_queue_options){.name = "the disk", .limits = limits, .leader = leader});
}

static void await_queue(struct file_queue *queue)
{
    while (!file_queue_wait(queue, HOUR))
        continue;
}

static void close_queue(struct file_queue *queue)
{
    await_queue(queue);
    assert_true(file_queue_close(queue));
    uv_run(&loop, UV_RUN_DEFAULT);
    assert_int_equal(uv_loop_close(&loop), 0);
    buffer_free(&messages);
    buffer_free(&sent);
    arena_free(&arena);
}

static void block_task(void *context, const void *data, size_t length)
{
    (void)context, (void)data, (void)length;
    sem_post(&has_blocked);
    sem_wait(&may_return);
}

static void block(struct file_queue *queue)
{
    file_queue_add(queue, block_task, NULL, NULL, 0);
    sem_wait(&has_blocked);
}

static void on_result(void *result, bool is_done)
{
    *(int *)result = is_done;
}

static void run_until_logged(const char *words)
{
    while (!strstr(buffer_text(&messages), words))
        uv_run(&loop, UV_RUN_ONCE);
}

TEST(a_slow_disk_throttles_output_and_loses_none)
{
    static const char block_of_output[200000];
    struct file_queue *queue = open_queue(HOUR, NULL);
    struct logfile *log = logfile_open(queue, "log", false, 0600);
    int result = -1;
    struct file_waiter waiter = {.callback = on_result, .context = &result};
    block(queue);
    assert_false(logfile_throttle(log, &waiter));
    logfile_write(log, block_of_output, sizeof block_of_output);
    logfile_write(log, block_of_output, sizeof block_of_output);
    assert_true(logfile_throttle(log, &waiter));
    uv_run(&loop, UV_RUN_NOWAIT);
    assert_int_equal(result, -1);
    sem_post(&may_return);
    while (result < 0)
        uv_run(&loop, UV_RUN_ONCE);
    await_queue(queue);
    assert_int_equal(logfile_state(log).end, 2 * sizeof block_of_output);
    assert_int_equal(messages.length, 0);
    logfile_close(log);
    close_queue(queue);
}

TEST(a_hung_disk_gets_what_fits_in_order_and_a_note_of_the_rest)
{
    struct file_queue *queue = open_queue(200, NULL);
    struct logfile *logs[] = {logfile_open(queue, "0", false, 0600),
                              logfile_open(queue, "1", false, 0600)};
    block(queue);
    run_until_logged("the disk has not answered");
    for (int line = 0; line < 20000; line++) {
        buffer_printf(&sent, "%09d\n", line);
        for (size_t i = 0; i < COUNT_OF(logs); i++)
            logfile_write(logs[i], sent.data + sent.length - 10, 10);
    }
    int result = -1;
    struct file_waiter waiter = {.callback = on_result, .context = &result};
    assert_false(logfile_throttle(logs[0], &waiter));
    file_queue_flush(queue, &waiter);
    assert_int_equal(result, false);
    file_queue_write_file(queue, "record", "kept", true, 0600);

    sem_post(&may_return);
    run_until_logged("the disk answers again");
    await_queue(queue);
    for (size_t i = 0; i < COUNT_OF(logs); i++) {
        logfile_write(logs[i], "end", 3);
        logfile_close(logs[i]);
        await_queue(queue);
        const char *text = file_read(&arena, i ? "1" : "0", MIB);
        size_t kept = (size_t)(strstr(text, "\nlongboat: ") - text);
        assert_in_range(kept, 49000, 50010);
        assert_memory_equal(text, sent.data, kept);
        assert_string_equal(text + kept,
                            arena_printf(&arena,
                                         "\nlongboat: %zu bytes could not be written here\nend",
                                         sent.length - kept));
    }
    assert_string_equal(file_read(&arena, "record", MIB), "kept");
    close_queue(queue);
}

TEST(a_follower_writes_nothing_before_its_leader_has)
{
    struct file_queue *leader = open_queue(HOUR, NULL), *follower = open_queue(HOUR, leader);
    int result = -1;
    struct file_waiter waiter = {.callback = on_result, .context = &result};
    block(leader);
    file_queue_write_file(leader, "both", "event, ", false, 0600);
    file_queue_write_file(follower, "both", "message", false, 0600);
    file_queue_flush(leader, &waiter);
    assert_false(file_queue_wait(follower, 20));
    sem_post(&may_return);
    while (result < 0)
        uv_run(&loop, UV_RUN_ONCE);
    assert_int_equal(result, true);
    assert_string_equal(file_read(&arena, "both", MIB), "event, message");
    assert_true(file_queue_close(follower));
    close_queue(leader);
}

static char byte_at(int64_t offset)
{
    return (char)(offset * 7 + offset / 251);
}

static void write_pattern(struct logfile *log, int64_t *size, size_t length)
{
    char *bytes = arena_alloc(&arena, length, 1);
    for (size_t i = 0; i < length; i++)
        bytes[i] = byte_at((*size)++);
    logfile_write(log, bytes, length);
}

/* Whatever is read must be what was written at its offset. */
static size_t read_pattern(int64_t size, int64_t *offset, size_t length)
{
    char bytes[4 * SEGMENT];
    length =
        log_range_read(&(struct log_range){.path = "dir/log", .size = size}, offset, bytes, length);
    for (size_t i = 0; i < length; i++)
        assert_int_equal(bytes[i], byte_at(*offset + (int64_t)i));
    return length;
}

static void check_newest_segments(int64_t size, uint64_t *seed)
{
    int64_t first = size > 2L * SEGMENT ? ((size - 1) / SEGMENT - 1) * SEGMENT : 0;
    assert_int_equal(log_end_offset("dir/log"), size);
    assert_int_equal(dir_list(&arena, "dir").count, size > SEGMENT ? 3 : 1);
    for (int i = 0; i < 8; i++) {
        int64_t from = i == 0 ? 0 : size - 1 - pick(seed, 3 * SEGMENT) % size, offset = from;
        int64_t to = from + 1 + pick(seed, 3 * SEGMENT);
        size_t length = read_pattern(size, &offset, (size_t)(to - from));
        to = to < size ? to : size;
        assert_int_equal(offset, from > first ? from : first);
        assert_int_equal(length, to > offset ? to - offset : 0);
    }
}

TEST(a_rotating_log_keeps_its_newest_two_segments_however_the_disk_keeps_up)
{
    struct file_queue *queue = open_queue(HOUR, NULL);
    for (uint64_t run = 1; run <= 20; run++) {
        uint64_t seed = run;
        int64_t size = 0;
        struct logfile *log = logfile_open_rotating(queue, "dir/log", SEGMENT, NULL);
        for (int step = 0; step < 20; step++) {
            bool is_blocked = pick(&seed, 3) == 0;
            if (is_blocked)
                block(queue);
            for (unsigned count = 1 + pick(&seed, 4); count > 0; count--) {
                write_pattern(log, &size, pick(&seed, 4) ? 1 + pick(&seed, 600) : SEGMENT);
                assert_false(logfile_throttle(log, &(struct file_waiter){0}));
                read_pattern(size, &(int64_t){size - pick(&seed, (unsigned)size)}, SEGMENT);
            }
            if (is_blocked)
                sem_post(&may_return);
            if (pick(&seed, 5) == 0) { /* as when a server starts again */
                struct logfile *closed = logfile_retain(log);
                logfile_close(closed);
                log = logfile_open_rotating(queue, "dir/log", SEGMENT, closed);
                logfile_release(closed);
            }
            await_queue(queue);
            check_newest_segments(size, &seed);
        }
        struct stat status;
        assert_true(lstat("dir/log", &status) == 0 && status.st_mode == (S_IFREG | 0600));
        logfile_close(logfile_retain(log));
        logfile_remove(log);
        logfile_release(log);
        await_queue(queue);
        assert_int_equal(dir_list(&arena, "dir").count, 0);
    }
    close_queue(queue);
}

TEST(a_rotating_log_catches_up_once_it_can_be_written)
{
    struct file_queue *queue = open_queue(HOUR, NULL);
    int64_t size = 0;
    assert_true(file_write("dir", "in the way", true, 0600));
    struct logfile *log = logfile_open_rotating(queue, "dir/log", SEGMENT, NULL);
    write_pattern(log, &size, 10L * SEGMENT);
    await_queue(queue);
    assert_true(logfile_state(log).has_gaps);
    assert_int_equal(unlink("dir"), 0);
    write_pattern(log, &size, 1);
    await_queue(queue);
    assert_false(logfile_state(log).has_gaps);
    check_newest_segments(size, &(uint64_t){1});
    logfile_close(log);
    close_queue(queue);
}

/* The rotation of the first segment and of a later one, stopped after each step. */
TEST(a_writer_that_is_killed_in_a_rotation_loses_nothing)
{
    static const struct {
        const char *offsets, *full, *newest;
        int64_t start;
    } steps[] = {
        {.offsets = "0-4\n", .full = "log"},
        {.offsets = "0-4\n", .full = "log.0-4"},
        {.offsets = "4-8\n", .full = "log.0-4"},
        {.offsets = "4-8\n", .full = "log.0-4", .newest = "log"},
        {.offsets = "8-12\n", .full = "log", .start = 8},
        {.offsets = "8-12\n", .full = "log.8-12", .start = 8},
        {.offsets = "12-16\n", .full = "log.8-12", .start = 8},
    };
    for (size_t i = 0; i < COUNT_OF(steps); i++) {
        assert_true(file_write("log.offsets", steps[i].offsets, true, 0600));
        assert_true(file_write(steps[i].full, "abcd", true, 0600));
        if (steps[i].newest)
            assert_true(file_write(steps[i].newest, "", true, 0600));
        struct log_range range = {.path = "log", .size = log_end_offset("log")};
        assert_int_equal(range.size, steps[i].start + 4);
        char bytes[16];
        int64_t offset = 0;
        assert_int_equal(log_range_read(&range, &offset, bytes, sizeof bytes), 4);
        assert_int_equal(offset, steps[i].start);
        assert_memory_equal(bytes, "abcd", 4);
        log_segments_remove("log");
        assert_int_equal(dir_list(&arena, ".").count, 0);
    }
    arena_free(&arena);
}

TEST(a_link_that_the_user_made_is_read_as_a_plain_log)
{
    char bytes[8];
    int64_t offset = 1;
    assert_true(file_write("log.old", "abcdef", true, 0600) && symlink("log.old", "log") == 0);
    assert_int_equal(log_end_offset("log"), 6);
    struct log_range range = {.path = "log", .start = 2, .size = 3};
    assert_int_equal(log_range_read(&range, &offset, bytes, sizeof bytes), 2);
    assert_memory_equal(bytes, "de", 2);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(a_slow_disk_throttles_output_and_loses_none),
        TEST_WITH_DIR(a_hung_disk_gets_what_fits_in_order_and_a_note_of_the_rest),
        TEST_WITH_DIR(a_follower_writes_nothing_before_its_leader_has),
        TEST_WITH_DIR(a_rotating_log_keeps_its_newest_two_segments_however_the_disk_keeps_up),
        TEST_WITH_DIR(a_rotating_log_catches_up_once_it_can_be_written),
        TEST_WITH_DIR(a_writer_that_is_killed_in_a_rotation_loses_nothing),
        TEST_WITH_DIR(a_link_that_the_user_made_is_read_as_a_plain_log),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
