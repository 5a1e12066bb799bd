#include "testing.h"

#include "base/address.h"
#include "base/bitset.h"
#include "base/buffer.h"
#include "base/env.h"
#include "base/files.h"
#include "base/proc_stat.h"
#include "base/range.h"
#include "base/text.h"
#include "job/slurm.h"
#include "supervise/output/tail.h"

#include <jansson.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static struct arena arena;

TEST(a_formatted_set_parses_back)
{
    for (uint64_t seed = 0; seed < 200; seed++) {
        uint64_t chance = seed;
        struct bitset set = {0};
        struct bitset again;
        for (unsigned left = pick(&chance, 60); left > 0; left--)
            bitset_add(&set, (int)pick(&chance, seed % 2 ? 40 : BITSET_SIZE));
        assert_true(bitset_parse(&again, bitset_format(&arena, &set, 0), BITSET_SIZE - 1));
        assert_memory_equal(&set, &again, sizeof set);
    }
}

TEST(bad_sets_are_refused)
{
    static const char *const lists[] = {"-1", "1-", "3-2", "1,,2", "1-2-3", "x", "10", "0x1"};
    struct bitset set;
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        assert_false(bitset_parse(&set, lists[i], 9));
    assert_true(bitset_parse(&set, " 1 , 3 - 5\r\n", 9));
    assert_string_equal(bitset_format(&arena, &set, 10), "11,13-15");
}

TEST(any_bytes_become_utf8_and_utf8_is_kept)
{
    static const char bytes[] = "a\x80\xbf\xc0\xc2\xe0\xa0\xed\xf0\x90\xf4\xf5\xff";
    uint64_t seed = 1;
    for (int round = 0; round < 5000; round++) {
        char text[8] = "";
        for (size_t i = 0, length = pick(&seed, sizeof text); i < length; i++)
            text[i] = bytes[pick(&seed, sizeof bytes - 1)];
        const char *clean = text_as_utf8(&arena, text);
        json_t *before = json_string(text);
        json_t *after = json_string(clean);
        assert_non_null(after);
        assert_int_equal(before != NULL, text_equal(text, clean));
        json_decref(before);
        json_decref(after);
    }
}

TEST(endpoints)
{
    struct endpoint endpoint;
    assert_true(endpoint_parse(&arena, " [::1]:80 ", &endpoint));
    assert_string_equal(endpoint.host, "::1");
    assert_int_equal(endpoint.port, 80);
    assert_true(endpoint_parse(&arena, "node-0.train", &endpoint));
    assert_int_equal(endpoint.port, -1);
    static const char *const bad[] = {"", ":80", "a:", "a:65536", "a b:1", "http://a:1", "[]"};
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(endpoint_parse(&arena, bad[i], &endpoint));
}

TEST(paths_are_made_absolute)
{
    assert_int_equal(chdir("/usr/lib"), 0);
    assert_string_equal(path_absolute(&arena, "./a//b/"), "/usr/lib/a/b");
    assert_string_equal(path_absolute(&arena, "../../x/../y"), "/x/../y");
    assert_string_equal(path_absolute(&arena, "/"), "/");
}

TEST(variables_are_told_apart_by_their_whole_name)
{
    struct env below = env_from(&arena, (char *[]){"AB=1", "A=2", "junk", "A=3", "A0=4", NULL});
    struct env above = {.arena = &arena};
    env_set(&above, "A", "x=y");
    struct env both = env_layer(&arena, &below, &above);
    env_sort(&both);
    assert_string_equal(strlist_join(&arena, &both.entries, " "), "A=x=y A0=4 AB=1");
    env_unset(&below, "A");
    assert_null(env_get(&below, "A"));
    assert_string_equal(env_get(&below, "AB"), "1");
}

TEST(a_tail_is_the_end_of_what_was_added)
{
    uint64_t seed = 2;
    struct tail tail = {0};
    struct buffer all = {0};
    for (int round = 0; round < 40; round++) {
        size_t before = all.length;
        for (unsigned left = 1 + pick(&seed, round % 4 ? 5000 : 2 * TAIL_SIZE); left > 0; left--)
            buffer_append(&all, &(char){(char)('a' + pick(&seed, 26))}, 1);
        tail_add(&tail, all.data + before, all.length - before);
        size_t skipped = all.length > TAIL_SIZE ? all.length - TAIL_SIZE : 0;
        assert_string_equal(tail_text(&tail, &arena), all.data + skipped);
    }
    tail_free(&tail);
    buffer_free(&all);
}

TEST(a_process_name_cannot_forge_its_fields)
{
    struct process process;
    assert_true(process_parse("77 (a) Z 1 1) S 5 6 7 0 -1 0 0 0 0 0 0 0 0 0 20 0 1 0 0 0 0 "
                              "18446744073709551615 0 0 0 0 0 0 0 16384 0",
                              &process));
    assert_string_equal(process.name, "a) Z 1 1");
    assert_int_equal(process.state, 'S');
    assert_int_equal(process.parent, 5);
    assert_int_equal(process.group, 6);
    assert_int_equal(process.ignored_signals, 1 << (SIGTERM - 1));
    assert_false(process_parse("77 (a) S 5", &process));
}

TEST(cpu_time_outlasts_a_month_on_many_cores)
{
    const long long seconds = 30LL * 86400 * 64;
    char stat[128];
    struct process process;
    snprintf(stat, sizeof stat,
             "77 (a) R 5 6 7 0 -1 0 0 0 0 0 %lld 0 0 0 20 0 1 0 0 0 0 0 0 0 0 0 0 0 0 0 0",
             seconds * sysconf(_SC_CLK_TCK));
    assert_true(process_parse(stat, &process));
    assert_int_equal(process.cpu_time, seconds * 1000);
}

TEST(ranges_are_sorted_and_joined)
{
    assert_string_equal(ranges_normalize(&arena, "7,,2-3,x,4,9-12,10"), "2-4,7,9-12");
    assert_string_equal(ranges_normalize(&arena, ""), "");
    arena_free(&arena);
}

TEST(the_first_node_of_a_slurm_list_keeps_its_zeros)
{
    assert_string_equal(slurm_first_node(&arena, "gpu[07-09,12],login1"), "gpu07");
    assert_string_equal(slurm_first_node(&arena, "rack[1,4]-n[003-9].ib,b"), "rack1-n003.ib");
    assert_string_equal(slurm_first_node(&arena, "a,b[1-2]"), "a");
    assert_null(slurm_first_node(&arena, "n[1"));
    assert_null(slurm_first_node(&arena, "--help"));
    arena_free(&arena);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranges_are_sorted_and_joined),
        cmocka_unit_test(the_first_node_of_a_slurm_list_keeps_its_zeros),
        cmocka_unit_test(a_formatted_set_parses_back),
        cmocka_unit_test(bad_sets_are_refused),
        cmocka_unit_test(any_bytes_become_utf8_and_utf8_is_kept),
        cmocka_unit_test(endpoints),
        cmocka_unit_test(paths_are_made_absolute),
        cmocka_unit_test(variables_are_told_apart_by_their_whole_name),
        cmocka_unit_test(a_tail_is_the_end_of_what_was_added),
        cmocka_unit_test(a_process_name_cannot_forge_its_fields),
        cmocka_unit_test(cpu_time_outlasts_a_month_on_many_cores),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
