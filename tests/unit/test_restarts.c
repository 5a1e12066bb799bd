#include "testing.h"

#include "base/alloc.h"
#include "job/restarts.h"

static struct restart_count count;

static struct restart_decision crash(struct restart_config config, int status, millis duration)
{
    return restart_decide(&count, &config,
                          (struct failed_attempt){.status = status, .duration = duration});
}

TEST(a_crash_loop_backs_off_and_a_steady_run_resets_it)
{
    static const millis pauses[] = {0, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000};
    struct restart_config config = {.max_restarts = 100, .backoff = 500, .steady_after = 30000};
    count = (struct restart_count){0};
    for (size_t i = 0; i < COUNT_OF(pauses); i++)
        assert_int_equal(crash(config, 1, 10).delay, pauses[i]);
    assert_int_equal(crash(config, 1, 30000).delay, 0);
}

TEST(the_budget_is_exact_and_a_rerun_is_free)
{
    struct restart_config config = {.max_restarts = 2, .rerun_status = 102, .failure_status = 101};
    count = (struct restart_count){0};
    assert_int_equal(crash(config, 1, 0).outcome, OUTCOME_OPEN);
    assert_int_equal(crash(config, 1, 0).outcome, OUTCOME_OPEN);
    assert_int_equal(crash(config, 102, 0).outcome, OUTCOME_OPEN);
    assert_int_equal(count.restarts, 2);
    assert_int_equal(crash(config, 1, 0).outcome, OUTCOME_FAILED);
    assert_int_equal(crash(config, 1, 0).status, 101);
}

TEST(a_fatal_status_or_finished_trainers_end_the_job)
{
    struct restart_config config = {.max_restarts = 5, .fatal_statuses = "2,64-78"};
    count = (struct restart_count){0};
    assert_int_equal(crash(config, 70, 0).outcome, OUTCOME_FATAL_STATUS);
    assert_int_equal(
        restart_decide(&count, &config, (struct failed_attempt){.status = 1, .trained = true})
            .outcome,
        OUTCOME_FAILED);
    assert_int_equal(count.restarts, 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crash_loop_backs_off_and_a_steady_run_resets_it),
        cmocka_unit_test(the_budget_is_exact_and_a_rerun_is_free),
        cmocka_unit_test(a_fatal_status_or_finished_trainers_end_the_job),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
