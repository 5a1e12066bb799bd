/* The lifecycle on simulated time. */
#include "testing.h"

#include "job/lifecycle.h"

#include <signal.h>

static struct lifecycle_config rules;
static struct lifecycle life;
static millis now;

static void begin(void)
{
    rules = (struct lifecycle_config){
        .cause_timeout = 5000, .shutdown_timeout = 30000, .kill_timeout = 60000};
    now = 1000;
    lifecycle_init(&life, &rules);
    lifecycle_begin(&life);
}

static struct lifecycle_actions give(enum input_kind kind, int value)
{
    return lifecycle_step(&life, (struct input){kind, value}, now);
}

/* Sleeps through any notice until the phase's deadline, which must be `duration` away. */
static struct lifecycle_actions time_out_after(millis duration)
{
    assert_int_equal(life.deadline - now, duration);
    if (life.wake_at < life.deadline && life.phase != PHASE_KILLING) {
        now = life.wake_at;
        assert_true(give(INPUT_TIME, 0).explain);
    }
    now = life.deadline;
    return give(INPUT_TIME, 0);
}

TEST(a_running_job_needs_no_wake_up)
{
    begin();
    assert_true(life.wake_at == NEVER);
}

TEST(a_victim_delays_the_stop_and_grace_ends_in_a_kill)
{
    begin();
    assert_int_equal(give(INPUT_VICTIM, 0).signal_workers, 0);
    now += 1000;
    give(INPUT_VICTIM, 0);
    assert_int_equal(time_out_after(4000).signal_workers, SIGTERM);
    assert_true(time_out_after(30000).kill);
}

TEST(the_time_that_a_save_takes_is_not_grace_time)
{
    begin();
    give(INPUT_SIGNAL, SIGTERM);
    now += 10000;
    for (int i = 0; i < 100; i++, now += 20000) {
        assert_false(give(INPUT_TIME, 0).kill);
        give(INPUT_SAVING, 0);
    }
    give(INPUT_SAVED, 0);
    assert_true(time_out_after(20000).kill);
}

TEST(a_save_that_has_stalled_is_killed)
{
    begin();
    give(INPUT_SIGNAL, SIGTERM);
    now += 29000;
    give(INPUT_SAVING, 0);
    give(INPUT_TIME, 0);
    assert_true(time_out_after(30000).kill);
}

TEST(the_cause_ends_the_wait_for_it)
{
    begin();
    give(INPUT_VICTIM, 0);
    assert_int_equal(give(INPUT_FAILURE, 0).signal_workers, SIGTERM);
    struct lifecycle_actions last = give(INPUT_LEFTOVERS, LEFTOVERS_NONE);
    assert_true(last.judge && !last.give_up);
    assert_int_equal(life.phase, PHASE_OVER);
}

TEST(strays_get_a_moment_and_a_wrapped_trainer_gets_the_grace_time)
{
    begin();
    give(INPUT_SIGNAL, SIGTERM);
    give(INPUT_LEFTOVERS, LEFTOVERS_FINISHING);
    assert_int_equal(life.deadline - now, 30000);
    give(INPUT_LEFTOVERS, LEFTOVERS_RUNNING);
    assert_true(time_out_after(200).signal_strays);
    assert_true(time_out_after(2000).kill);
}

TEST(a_survivor_is_not_waited_for_without_end)
{
    begin();
    give(INPUT_FAILURE, 0);
    time_out_after(30000);
    assert_true(time_out_after(60000).give_up);
}

TEST(a_repeated_signal_does_not_cut_the_grace_short)
{
    begin();
    assert_int_equal(give(INPUT_SIGNAL, SIGTERM).signal_workers, SIGTERM);
    struct lifecycle_actions repeat = give(INPUT_SIGNAL, SIGTERM);
    assert_false(repeat.kill || repeat.signal_workers);
    assert_true(give(INPUT_KILL, 0).kill);
}

TEST(time_spent_suspended_does_not_count)
{
    begin();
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
                                          {INPUT_LEFTOVERS, LEFTOVERS_NONE},
                                          {INPUT_LEFTOVERS, LEFTOVERS_RUNNING},
                                          {INPUT_LEFTOVERS, LEFTOVERS_FINISHING},
                                          {INPUT_TIME, 0},
                                          {INPUT_TIME, 0},
                                          {INPUT_TIME, 0},
                                          {INPUT_SIGNAL, SIGTERM},
                                          {INPUT_SIGNAL, SIGINT},
                                          {INPUT_KILL, 0}};
    /* Reasons to end the job are rare, so that schedules get far. */
    return inputs[pick(seed, pick(seed, 8) ? COUNT_OF(inputs) - 3 : COUNT_OF(inputs))];
}

static void run_schedule(uint64_t seed)
{
    begin();
    int judged = 0;
    for (int step = 0; life.phase != PHASE_OVER; step++) {
        assert_true(step < 10000);
        struct input input = random_input(&seed);
        enum phase before = life.phase;
        now += pick(&seed, 20000);
        struct lifecycle_actions orders = give(input.kind, input.value);
        bool tree_is_gone = input.kind == INPUT_LEFTOVERS && input.value == LEFTOVERS_NONE;
        assert_true(life.phase >= before && orders.kill + orders.judge <= 1);
        assert_true(!orders.judge || tree_is_gone || before == PHASE_KILLING);
        judged += orders.judge;
        assert_int_equal(life.wake_at == NEVER,
                         life.phase == PHASE_RUNNING || life.phase == PHASE_OVER);
    }
    struct lifecycle_actions late = give(random_input(&seed).kind, SIGTERM);
    assert_int_equal(judged, 1);
    assert_false(late.signal_workers || late.kill || late.judge);
}

TEST(any_schedule_moves_forward_and_is_judged_once)
{
    for (uint64_t seed = 0; seed < 5000; seed++)
        run_schedule(seed);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_running_job_needs_no_wake_up),
        cmocka_unit_test(a_victim_delays_the_stop_and_grace_ends_in_a_kill),
        cmocka_unit_test(the_time_that_a_save_takes_is_not_grace_time),
        cmocka_unit_test(a_save_that_has_stalled_is_killed),
        cmocka_unit_test(the_cause_ends_the_wait_for_it),
        cmocka_unit_test(strays_get_a_moment_and_a_wrapped_trainer_gets_the_grace_time),
        cmocka_unit_test(a_survivor_is_not_waited_for_without_end),
        cmocka_unit_test(a_repeated_signal_does_not_cut_the_grace_short),
        cmocka_unit_test(time_spent_suspended_does_not_count),
        cmocka_unit_test(any_schedule_moves_forward_and_is_judged_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
