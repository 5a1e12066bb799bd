#include "testing.h"

#include "base/options.h"
#include "base/text.h"
#include "job/paddle/paddle.h"
#include "job/torchrun/torchrun.h"

#include <string.h>

static struct arena arena;
static struct options options;
static struct error error;

static bool parse(const struct option_group *const *table, const char *line)
{
    return options_parse(&options, &arena, table, strlist_split(&arena, line, ' ').items, &error);
}

TEST(values_come_in_every_form)
{
    assert_true(
        parse(torchrun_options, "--nproc_per-node=2 --rol a=b -mr3 -t=1 --shut .5 x --role y"));
    assert_string_equal(option(&options, "nproc-per-node")->text, "2");
    assert_string_equal(option(&options, "role")->text, "a=b");
    assert_true(option(&options, "module")->number);
    assert_string_equal(option(&options, "redirects")->text, "3");
    assert_string_equal(option(&options, "tee")->text, "1");
    assert_int_equal(option(&options, "shutdown-timeout")->number, 500);
    assert_string_equal(strlist_join(&arena, &options.operands, " "), "x --role y");
}

TEST(a_fallback_is_not_a_given_value)
{
    assert_true(parse(paddle_options, "--rank -1 -- --script"));
    assert_string_equal(option(&options, "rank")->source, "--rank");
    assert_null(option(&options, "start_port")->source);
    assert_int_equal(option(&options, "start_port")->number, 6070);
    assert_string_equal(options.operands.items[0], "--script");
}

TEST(flags_or_variables_can_take_precedence)
{
    struct env env = env_from(&arena, (char *[]){"PET_ROLE=v", "PET_MODULE=2", "PET_TEE=", NULL});
    assert_true(parse(torchrun_options, "--role f x"));
    assert_true(options_read_variables(&options, &env, FLAGS_WIN, &error));
    assert_string_equal(option(&options, "role")->text, "f");
    assert_int_equal(option(&options, "module")->number, 1);
    assert_string_equal(option(&options, "tee")->text, "0");
    assert_true(options_read_variables(&options, &env, VARIABLES_WIN, &error));
    assert_string_equal(option(&options, "role")->source, "PET_ROLE");
}

static void check_table(const struct option_group *const *table)
{
    assert_true(parse(table, "x"));
    for (int i = 0; i < options.count; i++) {
        const struct option_def *def = options.values[i].def;
        struct strlist names = option_names(&arena, def);
        for (int n = 0; n < names.count; n++)
            assert_ptr_equal(option(&options, names.items[n])->def, def);
        assert_true(def->unsupported || text_ends(def->help, "."));
        assert_true(def->unsupported || (def->value != NULL) == (def->kind != OPTION_SWITCH));
        assert_true(def->kind != OPTION_INTEGER || def->max > def->min);
    }
}

TEST(the_tables_are_complete_and_have_no_name_twice)
{
    check_table(paddle_options);
    check_table(torchrun_options);
}

TEST(swapping_two_letters_gets_the_right_suggestion)
{
    uint64_t seed = 3;
    assert_true(parse(torchrun_options, "x"));
    struct options table = options;
    for (int i = 0; i < table.count; i++) {
        const char *name = option_names(&arena, table.values[i].def).items[0];
        char *typo = arena_strdup(&arena, name);
        size_t at = pick(&seed, (unsigned)strlen(name) - 1);
        typo[at] = name[at + 1];
        typo[at + 1] = name[at];
        if (text_equal(typo, name))
            continue;
        assert_false(parse(torchrun_options, arena_printf(&arena, "--%s 1 x", typo)));
        assert_true(text_ends(error.message, arena_printf(&arena, "did you mean --%s?", name)));
    }
}

TEST(a_duration_has_units_in_falling_order_or_is_seconds)
{
    static const struct {
        const char *text;
        millis duration;
    } good[] = {{"0", 0},           {"0s", 0},       {" 2.5 ", 2500},    {"1e3", 1000000},
                {"90s", 90000},     {"10m", 600000}, {"10 min", 600000}, {"1.5h", 5400000},
                {"1d", 86400000},   {"250ms", 250},  {"0.0001", 1},      {"1.001", 1001},
                {"1h 30m", 5400000}};
    static const char *const bad[] = {"",       "s",    "-1s",  "1h-5m", "10x", "10M",
                                      "1m1h",   "1s1s", "1h30", "nan",   "inf", "1e10",
                                      "99999d", "1:30", "5mm",  "5 5"};
    millis duration;
    for (size_t i = 0; i < COUNT_OF(good); i++) {
        assert_true(duration_parse(good[i].text, &duration));
        assert_int_equal(duration, good[i].duration);
    }
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        assert_false(duration_parse(bad[i], &duration));
    uint64_t seed = 5;
    for (int round = 0; round < 1000; round++) {
        unsigned h = pick(&seed, 999), m = pick(&seed, 99), s = pick(&seed, 99),
                 ms = pick(&seed, 1000);
        assert_true(duration_parse(arena_printf(&arena, "%uh%um%u.%03us", h, m, s, ms), &duration));
        assert_int_equal(duration, (((millis)h * 60 + m) * 60 + s) * 1000 + ms);
    }
    assert_false(parse(torchrun_options, "--hang-timeout 10x x"));
    assert_contains(error.message,
                    "--hang-timeout: expected a number of seconds, or a time such as");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(values_come_in_every_form),
        cmocka_unit_test(a_fallback_is_not_a_given_value),
        cmocka_unit_test(flags_or_variables_can_take_precedence),
        cmocka_unit_test(the_tables_are_complete_and_have_no_name_twice),
        cmocka_unit_test(swapping_two_letters_gets_the_right_suggestion),
        cmocka_unit_test(a_duration_has_units_in_falling_order_or_is_seconds),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
