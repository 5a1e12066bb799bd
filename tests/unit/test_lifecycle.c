/* The lifecycle on simulated time. */
#include "testing.h"

#include "base/error.h"
#include "job/lifecycle.h"

#include <signal.h>

static struct lifecycle_rules rules;
static struct lifecycle life;
static millis now;

static void begin(int max_restarts)
{
    rules = (struct lifecycle_rules){.max_restarts = max_restarts,
                                     .restart_backoff = 500,
                                     .cause_timeout = 5000,
                                     .shutdown_timeout = 30000,
                                     .kill_timeout = 60000};
    now = 1000;
    assert_true(lifecycle_begin(&life, &rules, now).start);
}

static struct orders give(enum input_kind kind, int value)
{
    return lifecycle_step(&life, (struct input){kind, value}, now);
}

/* Sleeps through any notice until the phase's deadline, which must be `duration` away. */
static struct orders time_out_after(millis duration)
{
    assert_int_equal(life.deadline - now, duration);
    if (life.wake_at < life.deadline && life.phase != PHASE_KILLING) {
        now = life.wake_at;
        assert_true(give(INPUT_TIME, 0).explain);
    }
    now = life.deadline;
    return give(INPUT_TIME, 0);
}

static void crash(int status)
{
    assert_int_equal(give(INPUT_FAILURE, 0).signal_workers, SIGTERM);
    assert_true(give(INPUT_REMAINS, REMAINS_NONE).judge);
    give(INPUT_VERDICT, status);
}

TEST(a_running_job_needs_no_wake_up)
{
    begin(0);
    assert_true(life.wake_at == NEVER);
}

TEST(a_victim_delays_the_stop_and_grace_ends_in_a_kill)
{
    begin(0);
    assert_int_equal(give(INPUT_VICTIM, 0).signal_workers, 0);
    now += 1000;
    give(INPUT_VICTIM, 0);
    assert_int_equal(time_out_after(4000).signal_workers, SIGTERM);
    assert_true(time_out_after(30000).kill);
}

TEST(the_cause_ends_the_wait_for_it)
{
    begin(0);
    give(INPUT_VICTIM, 0);
    crash(7);
    assert_int_equal(life.phase, PHASE_DONE);
    assert_int_equal(life.status, 7);
}

TEST(a_crash_loop_backs_off_and_a_steady_run_resets_it)
{
    static const millis pauses[] = {0, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000};
    begin(100);
    for (size_t i = 0; i < COUNT_OF(pauses); i++) {
        crash(1);
        assert_true(time_out_after(pauses[i]).start);
    }
    now += 30000;
    crash(1);
    assert_true(time_out_after(0).start);
}

TEST(strays_get_a_moment_and_a_wrapped_trainer_gets_the_grace_time)
{
    begin(0);
    give(INPUT_SIGNAL, SIGTERM);
    give(INPUT_REMAINS, REMAINS_FINISHING);
    assert_int_equal(life.deadline - now, 30000);
    give(INPUT_REMAINS, REMAINS_STRAYS);
    assert_true(time_out_after(200).signal_strays);
    assert_true(time_out_after(2000).kill);
}

TEST(nothing_is_started_on_top_of_a_survivor)
{
    begin(5);
    give(INPUT_FAILURE, 0);
    time_out_after(30000);
    assert_true(time_out_after(60000).judge);
    give(INPUT_VERDICT, 1);
    assert_int_equal(life.phase, PHASE_DONE);
    assert_int_equal(life.status, STATUS_INTERNAL);
}

TEST(only_an_interrupt_cuts_the_grace_short)
{
    begin(0);
    assert_int_equal(give(INPUT_SIGNAL, SIGTERM).signal_workers, SIGTERM);
    struct orders repeat = give(INPUT_SIGNAL, SIGTERM);
    assert_false(repeat.kill || repeat.signal_workers);
    assert_true(give(INPUT_SIGNAL, SIGINT).kill);
    assert_int_equal(life.status, 128 + SIGTERM);
}

TEST(time_spent_suspended_does_not_count)
{
    begin(0);
    give(INPUT_SIGNAL, SIGTERM);
    now += 1000;
    give(INPUT_SUSPEND, 0);
    assert_true(life.wake_at == NEVER);
    now += 100000;
    give(INPUT_RESUME, 0);
    assert_true(time_out_after(29000).kill);
}

static struct input random_input(uint64_t *seed)
{
    static const struct input inputs[] = {{INPUT_FAILURE, 0},
                                          {INPUT_VICTIM, 0},
                                          {INPUT_REMAINS, REMAINS_NONE},
                                          {INPUT_REMAINS, REMAINS_STRAYS},
                                          {INPUT_REMAINS, REMAINS_FINISHING},
                                          {INPUT_TIME, 0},
                                          {INPUT_TIME, 0},
                                          {INPUT_TIME, 0},
                                          {INPUT_SIGNAL, SIGTERM},
                                          {INPUT_SIGNAL, SIGINT},
                                          {INPUT_ABANDONED, 0}};
    /* Reasons to end the job are rare, so that schedules get far. */
    return inputs[pick(seed, pick(seed, 8) ? COUNT_OF(inputs) - 3 : COUNT_OF(inputs))];
}

static void run_schedule(uint64_t seed)
{
    begin((int)pick(&seed, 4));
    bool tree_alive = true;
    bool told_to_end = false;
    int starts = 1;
    for (int step = 0; life.phase != PHASE_DONE; step++) {
        assert_true(step < 10000);
        struct input input = random_input(&seed);
        now += pick(&seed, 20000);
        struct orders orders = give(input.kind, input.value);
        told_to_end |= input.kind == INPUT_SIGNAL || input.kind == INPUT_ABANDONED;
        tree_alive &= !(input.kind == INPUT_REMAINS && input.value == REMAINS_NONE);
        assert_true(orders.kill + orders.judge + orders.start <= 1);
        if (orders.judge)
            orders = give(INPUT_VERDICT, (int)pick(&seed, 4));
        assert_false(orders.start && (tree_alive || told_to_end));
        tree_alive |= orders.start;
        starts += orders.start;
        assert_int_equal(life.wake_at == NEVER,
                         life.phase == PHASE_RUNNING || life.phase == PHASE_DONE);
    }
    assert_true(starts <= rules.max_restarts + 1);
    assert_int_equal(life.status > STATUS_SIGNAL_BASE, told_to_end);
}

TEST(any_schedule_ends_within_budget_and_never_overlaps_attempts)
{
    for (uint64_t seed = 0; seed < 5000; seed++)
        run_schedule(seed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_running_job_needs_no_wake_up),
        cmocka_unit_test(a_victim_delays_the_stop_and_grace_ends_in_a_kill),
        cmocka_unit_test(the_cause_ends_the_wait_for_it),
        cmocka_unit_test(a_crash_loop_backs_off_and_a_steady_run_resets_it),
        cmocka_unit_test(strays_get_a_moment_and_a_wrapped_trainer_gets_the_grace_time),
        cmocka_unit_test(nothing_is_started_on_top_of_a_survivor),
        cmocka_unit_test(only_an_interrupt_cuts_the_grace_short),
        cmocka_unit_test(time_spent_suspended_does_not_count),
        cmocka_unit_test(any_schedule_ends_within_budget_and_never_overlaps_attempts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
