#include "testing.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/text.h"
#include "base/thread.h"
#include "supervise/output/sink.h"

#include <fcntl.h>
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

static struct sink *open_sink(size_t disk, millis write_timeout)
{
    buffer_free(&sent);
    buffer_free(&received);
    assert_int_equal(pipe(ends), 0);
    return sink_open(
        ends[1], "/tmp",
        (struct sink_limits){.memory = 40000, .disk = disk, .write_timeout = write_timeout});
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

static void save_leftover(void *saved, const char *data, size_t length)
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

TEST(what_is_never_taken_is_handed_back)
{
    struct buffer saved = {0};
    static struct sink *volatile sink; /* which its blocked thread keeps, and so is no leak */
    sink = open_sink((size_t)2 * MIB, HOUR);
    send_a_mebibyte(sink);
    assert_int_not_equal(sink_wait(sink, 1), SINK_DRAINED);
    assert_true(sink_close(sink, save_leftover, &saved) > MIB / 2);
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

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reader_that_keeps_reading_loses_nothing),
        cmocka_unit_test(a_stalled_reader_is_told_how_much_it_missed),
        cmocka_unit_test(what_is_never_taken_is_handed_back),
        cmocka_unit_test(a_closed_reader_takes_everything),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
