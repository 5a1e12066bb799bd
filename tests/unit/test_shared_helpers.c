/* The line splitter, atomic file replacement and the stoppable thread. */
#include "testing.h"

#include "base/files.h"
#include "base/line_splitter.h"
#include "base/thread.h"
#include "scratch.h"

#include <errno.h>
#include <sys/stat.h>

/* Each line, followed by a newline or, if it is partial, by "|". */
static char *split_in_chunks(struct arena *arena, const char *text, size_t max_length,
                             unsigned max_chunk, uint64_t *seed)
{
    struct line_splitter splitter = {.max_length = max_length};
    struct buffer out = {0};
    struct text_line line;
    while (*text) {
        size_t length = strnlen(text, 1 + pick(seed, max_chunk));
        line_splitter_feed(&splitter, text, length);
        text += length;
        while (line_splitter_next(&splitter, &line))
            buffer_printf(&out, "%.*s%c", (int)line.length, line.text,
                          line.is_partial ? '|' : '\n');
    }
    if (line_splitter_flush(&splitter, &line))
        buffer_printf(&out, "%.*s|", (int)line.length, line.text);
    line_splitter_free(&splitter);
    return buffer_finish(&out, arena);
}

TEST(a_long_line_comes_in_pieces)
{
    struct arena arena = {0};
    uint64_t seed = 1;
    assert_string_equal(split_in_chunks(&arena, "abc\n\nabcdefg\nab", 3, 1, &seed),
                        "abc\n\nabc|def|g\nab|");
    arena_free(&arena);
}

TEST(lines_do_not_depend_on_the_chunks)
{
    for (uint64_t round = 0; round < 500; round++) {
        struct arena arena = {0};
        uint64_t seed = round;
        char text[100] = "";
        for (unsigned i = pick(&seed, sizeof text); i > 0; i--)
            text[i - 1] = "abcd\n"[pick(&seed, 5)];
        size_t max_length = 1 + pick(&seed, 8);
        assert_string_equal(split_in_chunks(&arena, text, max_length, 30, &seed),
                            split_in_chunks(&arena, text, max_length, 1, &seed));
        arena_free(&arena);
    }
}

TEST(a_file_changes_only_at_the_commit)
{
    struct arena arena = {0};
    struct file_replacement file;
    assert_true(file_replace("file", "old", 3, 0600, FILE_SYNCED));
    assert_true(file_replacement_open(&file, "file", 0600));
    assert_int_equal(write_all(file.fd, "lost", 4), 4);
    file_replacement_abort(&file);
    assert_true(file_replacement_open(&file, "file", 0600));
    assert_int_equal(write_all(file.fd, "new", 3), 3);
    assert_string_equal(file_read(&arena, "file", 10), "old");
    assert_true(file_replacement_commit(&file, FILE_UNSYNCED));
    assert_string_equal(file_read(&arena, "file", 10), "new");
    assert_int_equal(dir_list(&arena, ".").count, 1);
    arena_free(&arena);
}

TEST(a_failed_replacement_leaves_no_file)
{
    struct arena arena = {0};
    assert_int_equal(mkdir("dir", 0700), 0);
    assert_false(file_replace("dir", "x", 1, 0600, FILE_SYNCED));
    assert_int_equal(errno, EISDIR);
    assert_int_equal(dir_list(&arena, ".").count, 1);
    arena_free(&arena);
}

static void *sleep_until_stopped(void *thread)
{
    while (thread_sleep(thread, NEVER))
        continue;
    return NULL;
}

TEST(a_stop_wakes_a_sleeping_thread)
{
    struct thread thread = {0};
    thread_stop(&thread);
    assert_true(thread_start(&thread, sleep_until_stopped, &thread));
    assert_true(thread_stop_within(&thread, 60000));
    assert_false(thread.is_running);
}

static void *read_one_byte(void *fd)
{
    char byte;
    return read(*(int *)fd, &byte, 1) == 1 ? fd : NULL;
}

TEST(a_blocked_thread_is_left_behind)
{
    static struct thread thread;
    static int ends[2];
    assert_int_equal(pipe(ends), 0);
    assert_true(thread_start(&thread, read_one_byte, &ends[0]));
    assert_false(thread_stop_within(&thread, 1));
    assert_int_equal(write_all(ends[1], "x", 1), 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_long_line_comes_in_pieces),
        cmocka_unit_test(lines_do_not_depend_on_the_chunks),
        TEST_WITH_DIR(a_file_changes_only_at_the_commit),
        TEST_WITH_DIR(a_failed_replacement_leaves_no_file),
        cmocka_unit_test(a_stop_wakes_a_sleeping_thread),
        cmocka_unit_test(a_blocked_thread_is_left_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
