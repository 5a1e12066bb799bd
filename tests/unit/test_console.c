#include "testing.h"

#include "supervise/output/console.h"

#include <stdlib.h>
#include <string.h>

enum {
    SOURCES = 3
};

static struct buffer screen;
static struct console console;
static struct console_source sources[SOURCES];
static millis now;

static void record(void *context, const char *data, size_t length)
{
    buffer_append(context, data, length);
}

static void begin(bool terminal, bool prefixed)
{
    static const char *const prefixes[SOURCES] = {"0:", "1:", "2:"};
    buffer_free(&screen);
    now = 1;
    console = (struct console){.write = record, .context = &screen, .terminal = terminal};
    for (int i = 0; i < SOURCES; i++)
        sources[i] =
            (struct console_source){.console = &console, .prefix = prefixed ? prefixes[i] : NULL};
}

static void end(void)
{
    for (int i = 0; i < SOURCES; i++)
        console_source_close(&sources[i]);
    assert_int_equal(console.held, 0);
}

/* Pumps only when the console has asked for it, as its owner does. */
static void pass(millis duration)
{
    millis until = now + duration;
    for (millis wake_at; (wake_at = console_pump(&console, now)) <= until; now = wake_at)
        assert_true(wake_at > now);
    now = until;
}

static void print(int source, const char *text)
{
    console_feed(&sources[source], text, strlen(text), now);
    pass(0);
}

TEST(a_prompt_shows_after_a_moment_and_then_needs_no_wake_up)
{
    begin(false, false);
    print(0, "done\n(Pdb) ");
    assert_string_equal(buffer_text(&screen), "done\n");
    pass(CONSOLE_PARTIAL_DELAY);
    assert_string_equal(buffer_text(&screen), "done\n(Pdb) ");
    assert_true(console_pump(&console, now) == NEVER);
    end();
}

TEST(others_wait_for_a_line_that_is_being_written)
{
    begin(false, true);
    print(0, "slow ");
    pass(100);
    print(1, "quick\n");
    pass(CONSOLE_HOLD_TIME - 1);
    print(0, "line\n");
    assert_string_equal(buffer_text(&screen), "0:slow line\n1:quick\n");
    end();
}

TEST(a_line_that_was_broken_off_comes_again_whole)
{
    begin(false, true);
    print(0, "slow ");
    print(2, "only its newline is late");
    pass(100);
    pass(CONSOLE_HOLD_TIME);
    print(1, "quick\n");
    pass(CONSOLE_HOLD_TIME);
    print(0, "line\n");
    print(2, "\n");
    assert_string_equal(buffer_text(&screen),
                        "0:slow \n2:only its newline is late\n1:quick\n0:slow line\n");
    end();
}

TEST(a_bar_makes_way_at_once_and_is_erased_on_a_terminal)
{
    begin(true, true);
    print(0, "\r10%\r20%");
    pass(CONSOLE_PARTIAL_DELAY);
    print(1, "news\r\n");
    print(0, "\n");
    assert_string_equal(buffer_text(&screen), "\r0:10%\r0:20%\r\033[K1:news\r\n0:20%\n");
    end();
}

TEST(a_line_that_stdio_cut_at_the_end_of_a_block_waits_for_its_rest)
{
    char block[4096 + 1] = "";
    memset(block, '\n', 4096 - 3);
    memset(block + 4096 - 3, 'x', 3);
    begin(false, false);
    print(0, block);
    pass(100L * CONSOLE_HOLD_TIME);
    print(1, "other\n");
    print(0, "y\n");
    assert_string_equal(buffer_text(&screen) + 4096 - 3, "other\nxxxy\n");
    end();
}

TEST(what_is_held_back_is_bounded)
{
    begin(false, false);
    print(0, "prompt");
    pass(CONSOLE_PARTIAL_DELAY);
    char *block = xcalloc(1 << 20, 1);
    memset(block, 'x', (1 << 20) - 1);
    for (int i = 0; i < 40; i++) {
        print(1 + i % 2, block);
        assert_true(console.held <= CONSOLE_HOLD_BYTES);
    }
    free(block);
    end();
}

/* Each source writes "<source><sequence letter>..." lines, in pieces and with pauses. */
static void write_randomly(uint64_t seed, millis longest_pause, struct buffer written[SOURCES])
{
    size_t sent[SOURCES] = {0};
    for (int source = 0; source < SOURCES; source++)
        for (int line = 0; line < 8; line++)
            buffer_printf(&written[source], "%d%c%0*d.\n", source, 'a' + line, (int)pick(&seed, 30),
                          0);
    for (int idle = 0; idle < 20;) {
        unsigned source = pick(&seed, SOURCES);
        size_t left = written[source].length - sent[source];
        size_t length =
            idle > 10 || left == 0 ? left : 1 + pick(&seed, (unsigned)(left < 40 ? left : 40));
        console_feed(&sources[source], written[source].data + sent[source], length, now);
        sent[source] += length;
        idle = length ? 0 : idle + 1;
        pass(pick(&seed, (unsigned)longest_pause));
    }
    for (int source = 0; source < SOURCES; source++)
        print(source, written[source].data + sent[source]);
    pass(10L * CONSOLE_HOLD_TIME);
}

/* Returns how many lines on the screen are only the start of one. */
static int check_screen(struct buffer written[SOURCES])
{
    int fragments = 0;
    size_t seen[SOURCES] = {0};
    for (const char *line = buffer_text(&screen); *line; line = strchr(line, '\n') + 1) {
        int source = *line - '0';
        assert_in_range(source, 0, SOURCES - 1);
        size_t length = strcspn(line, "\n");
        assert_memory_equal(line, written[source].data + seen[source], length);
        if (line[length - 1] == '.')
            seen[source] += length + 1;
        else
            fragments++;
    }
    for (int source = 0; source < SOURCES; source++) {
        assert_int_equal(seen[source], written[source].length);
        buffer_free(&written[source]);
    }
    return fragments;
}

static int fragments_with_pauses_up_to(millis longest_pause)
{
    int fragments = 0;
    for (uint64_t seed = 0; seed < 500; seed++) {
        struct buffer written[SOURCES] = {0};
        begin(false, false);
        write_randomly(seed, longest_pause, written);
        fragments += check_screen(written);
        end();
    }
    return fragments;
}

TEST(every_line_arrives_whole_once_and_in_order)
{
    assert_int_equal(fragments_with_pauses_up_to(15), 0);
    assert_true(fragments_with_pauses_up_to(CONSOLE_HOLD_TIME) > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_prompt_shows_after_a_moment_and_then_needs_no_wake_up),
        cmocka_unit_test(others_wait_for_a_line_that_is_being_written),
        cmocka_unit_test(a_line_that_was_broken_off_comes_again_whole),
        cmocka_unit_test(a_bar_makes_way_at_once_and_is_erased_on_a_terminal),
        cmocka_unit_test(a_line_that_stdio_cut_at_the_end_of_a_block_waits_for_its_rest),
        cmocka_unit_test(what_is_held_back_is_bounded),
        cmocka_unit_test(every_line_arrives_whole_once_and_in_order),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
