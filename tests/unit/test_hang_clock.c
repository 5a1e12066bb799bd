#include "job/hang_clock.h"
#include "testing.h"

static const struct health_config config = {.hang_timeout = 10, .startup_timeout = 100};

TEST(start_up_has_its_own_allowance_until_the_first_progress)
{
    struct hang_clock clock = {.started_at = 1000};
    assert_int_equal(hang_clock_due_at(&clock, &config), 1100);
    clock.output_at = 1005;
    assert_int_equal(hang_clock_due_at(&clock, &config), 1015);
    assert_int_equal(hang_clock_due_at(&clock, &(struct health_config){0}), NEVER);
}

TEST(output_is_no_progress_once_there_are_heartbeats_but_a_pause_is)
{
    struct hang_clock clock = {.started_at = 1000, .heartbeat_at = 1001, .output_at = 1050};
    assert_int_equal(hang_clock_due_at(&clock, &config), 1011);
    clock.pause_at = 2000;
    assert_int_equal(hang_clock_due_at(&clock, &config), 2010);
}

/* The clock learns of output only when it looks. */
TEST(a_hang_is_found_exactly_when_it_is_due)
{
    for (uint64_t seed = 0; seed < 2000; seed++) {
        uint64_t shape = seed;
        millis first = 1 + pick(&shape, 99);
        millis gap = 1 + pick(&shape, 9);
        millis last = first + gap * pick(&shape, 30);
        struct hang_clock clock = {0};
        millis now = 0;
        while (now < hang_clock_due_at(&clock, &config)) {
            now = hang_clock_poll_at(&clock, &config, now);
            if (now >= first)
                clock.output_at = clock_earlier(now - (now - first) % gap, last);
        }
        assert_int_equal(now, last + config.hang_timeout);
    }
}

TEST(output_does_not_end_the_start_up_of_a_script_that_will_beat_or_still_imports)
{
    struct hang_clock clock = {.started_at = 1000, .output_at = 1005, .expects_heartbeats = true};
    assert_int_equal(hang_clock_due_at(&clock, &config), 1105);
    clock.heartbeat_at = 1050;
    assert_int_equal(hang_clock_due_at(&clock, &config), 1060);
    clock = (struct hang_clock){.started_at = 1000, .output_at = 1005, .importing_at = 1015};
    assert_int_equal(hang_clock_due_at(&clock, &config), 1105);
    clock.output_at = 1020;
    assert_int_equal(hang_clock_due_at(&clock, &config), 1030);
}

TEST(the_first_section_to_run_out_takes_the_place_of_the_other_limits)
{
    struct health_config warning = {.hang_warning = 5};
    struct hang_clock clock = {.started_at = 1000, .heartbeat_at = 1001};
    assert_int_equal(hang_clock_warn_at(&clock, &warning), 1006);
    assert_false(hang_clock_offer_section(&clock, (struct section_limit){.progress_at = 1001}));
    assert_true(hang_clock_offer_section(
        &clock, (struct section_limit){.timeout = 500, .progress_at = 1001}));
    assert_true(hang_clock_offer_section(
        &clock, (struct section_limit){.timeout = 300, .progress_at = 1100}));
    assert_false(hang_clock_offer_section(
        &clock, (struct section_limit){.timeout = 200, .progress_at = 1300}));
    assert_int_equal(hang_clock_due_at(&clock, &config), 1400);
    assert_int_equal(hang_clock_due_at(&clock, &warning), 1400);
    assert_int_equal(hang_clock_warn_at(&clock, &warning), NEVER);
    clock.pause_at = 2000;
    assert_int_equal(hang_clock_due_at(&clock, &config), 2300);
}

TEST(a_job_that_makes_progress_is_looked_at_once_for_each_warning_time)
{
    struct health_config warning = {.hang_warning = 600000};
    struct hang_clock clock = {.started_at = 1000, .output_at = 601000};
    assert_int_equal(hang_clock_poll_at(&clock, &warning, 601000), 1201000);
    assert_int_equal(hang_clock_poll_at(&clock, &(struct health_config){0}, 601000), NEVER);
    clock.warned_at = 1201000;
    assert_int_equal(hang_clock_warn_at(&clock, &warning), NEVER);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(start_up_has_its_own_allowance_until_the_first_progress),
        cmocka_unit_test(output_is_no_progress_once_there_are_heartbeats_but_a_pause_is),
        cmocka_unit_test(a_hang_is_found_exactly_when_it_is_due),
        cmocka_unit_test(
            output_does_not_end_the_start_up_of_a_script_that_will_beat_or_still_imports),
        cmocka_unit_test(the_first_section_to_run_out_takes_the_place_of_the_other_limits),
        cmocka_unit_test(a_job_that_makes_progress_is_looked_at_once_for_each_warning_time),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
