/* The styles of other printers than those that tests/e2e/test_causes.py runs. */
#include "testing.h"

#include "base/buffer.h"
#include "supervise/failure/diagnosis.h"

#define QUOTE "File \"/w/t.py\", line 4, in load|  raise KeyError(name)|KeyError: 'label'"

static struct arena arena;

static const char *const styles[] = {
    /* CPython. */
    "Traceback (most recent call last):\n  File \"/w/t.py\", line 9, in <module>\n    load()\n"
    "    ~~~~^^\n  File \"/w/t.py\", line 4, in load\n    raise KeyError(name)\nKeyError: "
    "'label'\n",
    /* IPython, plain and with context. */
    "Traceback (most recent call last):\n  File /w/t.py:9\n    load()\n  File /w/t.py:4 in load\n"
    "    raise KeyError(name)\nKeyError: 'label'\n",
    "--------\nKeyError     Traceback (most recent call last)\nFile /w/t.py:9\n----> 9 load()\n\n"
    "File /w/t.py:4, in load(name='label')\n      3 def load(name):\n"
    "----> 4     raise KeyError(name)\n        name = 'label'\n\nKeyError: 'label'\n",
    /* loguru and better_exceptions. */
    "Traceback (most recent call last):\n\n> File \"/w/t.py\", line 9, in <module>\n    load()\n"
    "    └ <function load>\n\n  File \"/w/t.py\", line 4, in load\n    raise KeyError(name)\n"
    "                   └ 'label'\n\nKeyError: 'label'\n",
    /* rich, narrow. */
    "╭─ Traceback (most recent ca─╮\n│ /w/t.py:9 in <module>      │\n│                            "
    "│\n"
    "│ ❱ 9 load()                 │\n│                            │\n│ /w/t.py:4 in               "
    "│\n"
    "│ load                       │\n│                            │\n│   3 def load(name):        "
    "│\n"
    "│ ❱ 4 │ raise KeyError(name) │\n╰────────────────────────────╯\nKeyError: 'label'\n",
    /* stackprinter and pretty_errors, which have no header. */
    "File \"/w/t.py\", line 9, in <module>\n--> 9    load()\n    ......\n\n"
    "File \"/w/t.py\", line 4, in load\n    3    def load(name):\n--> 4        raise "
    "KeyError(name)\n"
    "\nKeyError: 'label'\n",
    "--------\n/w/t.py 9 <module>\nload()\n\n/w/t.py 4 load\nraise KeyError(name)\n\nKeyError:\n"
    "'label'\n",
};
enum {
    STYLES_WITH_HEADER = 5
};

static const char *excerpt_of(struct diagnosis diagnosis)
{
    return strlist_join(&arena, &diagnosis.excerpt, "|");
}

TEST(every_style_gives_the_same_quote)
{
    for (size_t i = 0; i < COUNT_OF(styles); i++) {
        struct diagnosis diagnosis = diagnose(&arena, styles[i], EXIT_KILLED_OR_RUNNING);
        assert_string_equal(excerpt_of(diagnosis), QUOTE);
        assert_true(diagnosis.ends_in_exception);
    }
}

/* With a prefix on each line, warnings between the lines, and floods before and after. */
static void add_noise(struct buffer *output, const char *style, bool has_header, uint64_t *seed)
{
    static const char *const prefixes[] = {
        "", "[rank12]: ", "[default0]:", "3: ", "[1,0]<stderr>:", "(Worker pid=7) "};
    static const char WARNING[] = "[rank1]:[W103 10:00:00.1 TCPStore.cpp:125] Broken pipe\n";
    unsigned prefix = pick(seed, has_header ? COUNT_OF(prefixes) + 1 : 2);
    for (unsigned i = has_header ? pick(seed, 3000) : 0; i > 0; i--)
        buffer_printf(output, "\r%u%%|####|\rstep %u\r\n", i, i);
    bool has_own_prefix = strstr(style, "----\nKeyError ") != NULL;
    for (const char *end; (end = strchr(style, '\n')); style = end + 1) {
        if (prefix == COUNT_OF(prefixes) && !has_own_prefix)
            buffer_printf(output, "10:00:%u ", pick(seed, 1000));
        else
            buffer_add(output, prefixes[has_own_prefix ? prefix % 2 : prefix]);
        buffer_append(output, style, (size_t)(end + 1 - style));
        if (pick(seed, 8) == 0)
            buffer_add(output, WARNING);
    }
    for (unsigned i = pick(seed, 3000); i > 0; i--)
        buffer_add(output, WARNING);
}

TEST(prefixes_noise_and_the_size_of_reads_change_nothing)
{
    uint64_t seed = 13;
    for (int round = 0; round < 150; round++) {
        struct buffer output = {0};
        struct scanner scanner = {0};
        unsigned style = pick(&seed, COUNT_OF(styles));
        unsigned longest = 1U << (4 + pick(&seed, 13));
        add_noise(&output, styles[style], style < STYLES_WITH_HEADER, &seed);
        for (size_t at = 0, length; at < output.length; at += length) {
            length = 1 + pick(&seed, longest);
            length = length < output.length - at ? length : output.length - at;
            scanner_feed(&scanner, output.data + at, length, 7);
        }
        struct diagnosis diagnosis = diagnose_scanned(&arena, &scanner, "", EXIT_STATUS_1);
        assert_string_equal(excerpt_of(diagnosis), QUOTE);
        assert_int_equal(diagnosis.began_at, 7);
        scanner_free(&scanner);
        buffer_free(&output);
    }
}

TEST(a_data_loaders_exception_is_quoted_from_where_it_was_raised)
{
    struct diagnosis diagnosis = diagnose(
        &arena,
        "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\n"
        "KeyError: Caught KeyError in DataLoader worker process 0.\n"
        "Original Traceback (most recent call last):\n  File \"/w/t.py\", line 4, in load\n"
        "    raise KeyError(name)\nKeyError: 'label'\n",
        EXIT_KILLED_OR_RUNNING);
    assert_string_equal(excerpt_of(diagnosis), QUOTE);
}

TEST(the_main_threads_traceback_may_land_inside_that_of_paddles_loader)
{
    struct diagnosis diagnosis = diagnose(
        &arena,
        "Exception in thread Thread-1 (_thread_loop):\nTraceback (most recent call last):\n"
        "  File \"/v/site-packages/worker.py\", line 195, in reraise\n"
        "Traceback (most recent call last):\n  File \"t.py\", line 1, in <module>\n    next(b)\n"
        "SystemError: (Fatal) Blocking queue is killed because the data reader raises an "
        "exception.\n\n    raise self.exc_type(msg)\n"
        "ValueError: DataLoader worker(1) caught KeyError with message:\n"
        "Traceback (most recent call last):\n  File \"/w/t.py\", line 4, in load\n"
        "    raise KeyError(name)\nKeyError: 'label'\n",
        EXIT_STATUS_1);
    assert_string_equal(diagnosis.exception, "KeyError: 'label'");
    /* It must name the main thread's exception too, or what is read from memory replaces it. */
    assert_contains(excerpt_of(diagnosis), QUOTE "|which led to|SystemError");
}

TEST(a_printed_stack_is_no_exception)
{
    const char *output = "  File \"t.py\", line 1, in <module>\n    print_stack()\nloss: 3\n";
    assert_null(diagnose(&arena, output, EXIT_STATUS_1).exception);
}

TEST(a_crash_in_the_script_is_not_put_down_to_a_handled_exception)
{
    const char *dump =
        "Fatal Python error: Segmentation fault\n\nStack (most recent call first):\n"
        "  File \"/v/site-packages/a.py\", line 2 in call\n"
        "  File \"t.py\", line 7 in <module>\n\nExtension modules: numpy (total: 1)\n";
    struct diagnosis diagnosis =
        diagnose(&arena, arena_printf(&arena, "%s%s", styles[0], dump), EXIT_KILLED_OR_RUNNING);
    assert_string_equal(excerpt_of(diagnosis),
                        "Fatal Python error: Segmentation fault|File \"t.py\", line 7, in <module>|"
                        "File \"/v/site-packages/a.py\", line 2, in call");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_style_gives_the_same_quote),
        cmocka_unit_test(prefixes_noise_and_the_size_of_reads_change_nothing),
        cmocka_unit_test(a_data_loaders_exception_is_quoted_from_where_it_was_raised),
        cmocka_unit_test(the_main_threads_traceback_may_land_inside_that_of_paddles_loader),
        cmocka_unit_test(a_printed_stack_is_no_exception),
        cmocka_unit_test(a_crash_in_the_script_is_not_put_down_to_a_handled_exception),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
