#include "testing.h"

#include "scratch.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/log.h"
#include "base/text.h"
#include "base/thread.h"
#include "observe/logfile.h"
#include "supervise/output/sink.h"

#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    HOUR = 3600000,
    MIB = 1 << 20
};

static int ends[2];
static struct buffer sent;
static struct buffer received;

static void *read_to_end(void *unused)
{
    char data[3000];
    for (ssize_t length; (length = read(ends[0], data, sizeof data)) > 0;)
        buffer_append(&received, data, (size_t)length);
    return unused;
}

static struct sink *open_sink(size_t disk, millis patience)
{
    buffer_free(&sent);
    buffer_free(&received);
    assert_int_equal(pipe(ends), 0);
    return sink_open(ends[1], "/tmp", (struct sink_limits){40000, disk, patience});
}

static void send_a_mebibyte(struct sink *sink)
{
    uint64_t seed = 5;
    while (sent.length < MIB) {
        size_t before = sent.length;
        buffer_printf(&sent, "%0*zu\n", (int)pick(&seed, 20000), before);
        sink_write(sink, sent.data + before, sent.length - before);
    }
}

/* So that the sink's thread cannot catch up between two of the sender's writes. */
static void fill_the_pipe(void)
{
    buffer_printf(&sent, "%0*d", fcntl(ends[1], F_GETPIPE_SZ), 0);
    assert_int_equal(write_all(ends[1], sent.data, sent.length), sent.length);
}

static void rescue(void *saved, const char *data, size_t length)
{
    buffer_append(saved, data, length);
}

static void drain_and_close(struct sink *sink, pthread_t reader)
{
    assert_int_equal(sink_wait(sink, HOUR), SINK_DRAINED);
    assert_int_equal(sink_close(sink, NULL, NULL), 0);
    close(ends[1]);
    pthread_join(reader, NULL);
    close(ends[0]);
}

TEST(a_reader_that_keeps_reading_loses_nothing)
{
    struct sink *sink = open_sink(10000, HOUR);
    pthread_t reader;
    assert_true(thread_create(&reader, read_to_end, NULL));
    send_a_mebibyte(sink);
    drain_and_close(sink, reader);
    assert_string_equal(buffer_text(&received), sent.data);
}

TEST(a_stalled_reader_is_told_how_much_it_missed)
{
    struct sink *sink = open_sink(10000, 1);
    fill_the_pipe();
    send_a_mebibyte(sink);
    pthread_t reader;
    assert_true(thread_create(&reader, read_to_end, NULL));
    drain_and_close(sink, reader);
    const char *note =
        strstr(buffer_text(&received), "\nlongboat: the console fell behind and missed ");
    assert_non_null(note);
    size_t before = (size_t)(note - received.data);
    size_t missed = strtoul(note + strcspn(note, "0123456789"), NULL, 10);
    const char *after = strchr(note + 1, '\n') + 1;
    assert_memory_equal(received.data, sent.data, before);
    assert_true(missed > 0 && *after);
    assert_string_equal(after, sent.data + before + missed);
}

TEST(what_is_never_taken_is_rescued)
{
    struct buffer saved = {0};
    struct sink *sink = open_sink((size_t)2 * MIB, HOUR);
    send_a_mebibyte(sink);
    assert_int_not_equal(sink_wait(sink, 1), SINK_DRAINED);
    assert_true(sink_close(sink, rescue, &saved) > MIB / 2);
    assert_true(saved.length > MIB / 2 && text_ends(sent.data, saved.data));
    buffer_free(&saved);
    close(ends[0]);
}

TEST(a_closed_reader_takes_everything)
{
    struct sink *sink = open_sink(10000, HOUR);
    close(ends[0]);
    send_a_mebibyte(sink);
    assert_int_equal(sink_wait(sink, HOUR), SINK_DRAINED);
    assert_int_equal(sink_close(sink, NULL, NULL), 0);
}

/* A console that is a regular file is written through a file queue, as the logs are. */

static uv_loop_t loop;
static struct arena arena;
static struct buffer said;
static sem_t has_blocked, may_return;

static void note_message(void *context, const char *text, size_t length)
{
    buffer_append(context, text, length);
}

static struct file_queue *open_queue(millis patience, struct file_queue *leader)
{
    if (!leader) {
        uv_loop_init(&loop);
        sem_init(&has_blocked, 0, 0);
        sem_init(&may_return, 0, 0);
        log_set_handler(note_message, &said);
    }
    struct file_queue_limits limits = {.throttle_bytes = 1000,
                                       .max_bytes = 100000,
                                       .throttle_time = patience,
                                       .late_after = patience,
                                       .hung_after = patience};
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
    buffer_free(&said);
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

static void note_result(void *result, bool is_done)
{
    *(int *)result = is_done;
}

static void run_until_said(const char *words)
{
    while (!strstr(buffer_text(&said), words))
        uv_run(&loop, UV_RUN_ONCE);
}

TEST(a_slow_disk_throttles_output_and_loses_none)
{
    static const char block_of_output[200000];
    struct file_queue *queue = open_queue(HOUR, NULL);
    struct logfile *log = logfile_open(queue, "log", false, 0600);
    int result = -1;
    struct file_waiter waiter = {.callback = note_result, .context = &result};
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
    assert_int_equal(said.length, 0);
    logfile_close(log);
    close_queue(queue);
}

TEST(a_hung_disk_gets_what_fits_in_order_and_a_note_of_the_rest)
{
    struct file_queue *queue = open_queue(200, NULL);
    struct logfile *logs[] = {logfile_open(queue, "0", false, 0600),
                              logfile_open(queue, "1", false, 0600)};
    block(queue);
    run_until_said("the disk has not answered");
    buffer_free(&sent);
    for (int line = 0; line < 20000; line++) {
        buffer_printf(&sent, "%09d\n", line);
        for (size_t i = 0; i < COUNT_OF(logs); i++)
            logfile_write(logs[i], sent.data + sent.length - 10, 10);
    }
    int result = -1;
    struct file_waiter waiter = {.callback = note_result, .context = &result};
    assert_false(logfile_throttle(logs[0], &waiter));
    file_queue_flush(queue, &waiter);
    assert_int_equal(result, false);
    file_queue_write_file(queue, "record", "kept", true, 0600);

    sem_post(&may_return);
    run_until_said("the disk answers again");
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
    struct file_waiter waiter = {.callback = note_result, .context = &result};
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reader_that_keeps_reading_loses_nothing),
        cmocka_unit_test(a_stalled_reader_is_told_how_much_it_missed),
        cmocka_unit_test(what_is_never_taken_is_rescued),
        cmocka_unit_test(a_closed_reader_takes_everything),
        TEST_WITH_DIR(a_slow_disk_throttles_output_and_loses_none),
        TEST_WITH_DIR(a_hung_disk_gets_what_fits_in_order_and_a_note_of_the_rest),
        TEST_WITH_DIR(a_follower_writes_nothing_before_its_leader_has),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
