/* The runner's state machine on simulated time. */
#include "testing.h"

#include "supervise/runner_fsm.h"

#include <signal.h>

static const struct lifecycle_config config = {.cause_timeout = 5000,
                                               .helper_timeout = 7000,
                                               .shutdown_timeout = 30000,
                                               .stuck_timeout = NEVER,
                                               .kill_timeout = 60000};
static struct runner_fsm fsm;
static struct runner_actions actions; /* of the last step */
static millis now;

#define SEND(event, ...) step((struct runner_event){.kind = RUNNER_EVENT_##event, __VA_ARGS__})
#define SEND_BARE(event) step((struct runner_event){.kind = RUNNER_EVENT_##event})

static void step(struct runner_event event)
{
    actions = runner_fsm_step(&fsm, event, now);
}

/* Its position among the last step's actions, or -1. */
static int position_of(enum runner_action_kind kind)
{
    for (int i = 0; i < actions.count; i++)
        if (actions.items[i].kind == kind)
            return i;
    return -1;
}

static bool did(enum runner_action_kind kind)
{
    return position_of(kind) >= 0;
}

static int value_of(enum runner_action_kind kind)
{
    assert_true(did(kind));
    return actions.items[position_of(kind)].value;
}

static void reset(void)
{
    now = 1000;
    runner_fsm_init(&fsm, &config);
}

static void start_attempt(bool may_restart)
{
    SEND_BARE(PREPARE);
    assert_true(did(ACTION_START_PREFLIGHT));
    SEND_BARE(PREFLIGHT_PASSED);
    SEND(START, .may_restart = may_restart);
    assert_true(did(ACTION_START_WORKERS));
}

static void begin(void)
{
    reset();
    start_attempt(true);
}

/* Sleeps through any message until the state's deadline, which must be `duration` away. */
static void time_out_after(millis duration)
{
    assert_int_equal(fsm.deadline - now, duration);
    if (fsm.wake_at < fsm.deadline && fsm.state != RUNNER_KILLING) {
        now = fsm.wake_at;
        SEND_BARE(TIMER);
        assert_true(did(ACTION_LOG_WAIT));
    }
    now = fsm.deadline;
    SEND_BARE(TIMER);
}

TEST(a_running_job_needs_no_wake_up)
{
    begin();
    assert_true(fsm.wake_at == NEVER);
}

TEST(a_victim_delays_the_stop_and_grace_ends_in_a_kill)
{
    begin();
    SEND(WORKER_FAILED, .failure = FAILURE_LOST_PEER);
    assert_int_equal(value_of(ACTION_REPORT_FAILURE), FAILURE_LOST_PEER);
    assert_true(did(ACTION_SAMPLE_WORKERS) && !did(ACTION_SIGNAL_WORKERS));
    now += 1000;
    SEND(REMOTE_FAILURE, .failure = FAILURE_LOST_PEER);
    assert_false(did(ACTION_REPORT_FAILURE));
    time_out_after(4000);
    assert_int_equal(value_of(ACTION_SIGNAL_WORKERS), SIGTERM);
    time_out_after(30000);
    assert_true(did(ACTION_KILL) && !fsm.attempt.kill_requested);
}

TEST(the_cause_ends_the_wait_for_it)
{
    begin();
    SEND(REMOTE_FAILURE, .failure = FAILURE_LOST_PEER);
    SEND(WORKER_FAILED, .failure = FAILURE_OWN);
    assert_int_equal(value_of(ACTION_SIGNAL_WORKERS), SIGTERM);
    assert_int_equal(position_of(ACTION_EXAMINE_WORKERS), position_of(ACTION_SIGNAL_WORKERS) - 1);
    SEND(WORKER_FAILED, .failure = FAILURE_OWN);
    assert_int_equal(actions.count, 0);
    SEND(WORKERS_GONE, .leftovers = LEFTOVERS_NONE);
    assert_false(value_of(ACTION_END_ATTEMPT));
    assert_int_equal(fsm.state, RUNNER_IDLE);
}

TEST(stuck_workers_are_killed_only_for_the_sake_of_a_restart)
{
    for (int may_restart = 0; may_restart <= 1; may_restart++) {
        reset();
        start_attempt(may_restart);
        SEND(WORKER_FAILED, .failure = FAILURE_OWN);
        assert_int_equal(fsm.attempt.kills_stuck, may_restart);
        SEND(SIGNAL, .signal = SIGTERM);
        assert_true(fsm.attempt.has_lost_peer && !fsm.attempt.kills_stuck);
    }
}

TEST(the_cause_of_a_stop_tells_a_hang_from_a_lost_node_and_lasts_for_one_attempt)
{
    static const enum attempt_fault faults[] = {[STOP_ORDINARY] = FAULT_NONE,
                                                [STOP_AFTER_CRASH] = FAULT_NODE_LOST,
                                                [STOP_AFTER_HANG] = FAULT_HANG,
                                                [STOP_ON_REQUEST] = FAULT_NONE};
    reset();
    for (size_t cause = 0; cause < COUNT_OF(faults); cause++) {
        start_attempt(true);
        SEND(STOP, .signal = SIGTERM, .cause = (enum stop_cause)cause);
        assert_int_equal(did(ACTION_EXAMINE_WORKERS), cause == STOP_AFTER_HANG);
        assert_int_equal(fsm.attempt.kills_stuck, faults[cause] != FAULT_NONE);
        SEND(STOP, .signal = SIGTERM, .ends_job = true);
        SEND(WORKERS_GONE, .leftovers = LEFTOVERS_NONE);
        assert_int_equal(fsm.attempt.fault, faults[cause]);
    }
}

TEST(completion_is_reported_once_and_servers_get_their_time)
{
    begin();
    SEND(COMPLETION, .completion = COMPLETION_TRAINED);
    assert_int_equal(value_of(ACTION_REPORT_COMPLETION), COMPLETION_TRAINED);
    SEND(COMPLETION, .completion = COMPLETION_TRAINED);
    assert_int_equal(actions.count, 0);
    SEND_BARE(TRAINERS_DONE);
    time_out_after(7000);
    assert_true(did(ACTION_SIGNAL_WORKERS) && !fsm.attempt.kills_stuck);
}

TEST(the_time_that_a_save_takes_is_not_grace_time)
{
    begin();
    SEND(SIGNAL, .signal = SIGTERM);
    now += 10000;
    for (int i = 0; i < 100; i++, now += 20000) {
        SEND_BARE(TIMER);
        assert_false(did(ACTION_KILL));
        SEND_BARE(SAVE_PROGRESS);
    }
    SEND(SAVE_PROGRESS, .save_is_done = true);
    time_out_after(20000);
    assert_true(did(ACTION_KILL));
}

TEST(a_save_that_has_stalled_is_killed)
{
    begin();
    SEND(SIGNAL, .signal = SIGTERM);
    now += 29000;
    SEND_BARE(SAVE_PROGRESS);
    SEND_BARE(TIMER);
    time_out_after(30000);
    assert_true(did(ACTION_KILL));
}

TEST(leftovers_get_a_moment_and_a_wrapped_trainer_gets_the_grace_time)
{
    begin();
    SEND(SIGNAL, .signal = SIGTERM);
    SEND(WORKERS_GONE, .leftovers = LEFTOVERS_FINISHING);
    assert_int_equal(fsm.deadline - now, 30000);
    SEND(WORKERS_GONE, .leftovers = LEFTOVERS_RUNNING);
    time_out_after(200);
    assert_true(did(ACTION_TERMINATE_LEFTOVERS));
    time_out_after(2000);
    assert_true(did(ACTION_KILL));
}

TEST(a_survivor_is_not_waited_for_without_end)
{
    begin();
    SEND(WORKER_FAILED, .failure = FAILURE_OWN);
    time_out_after(30000);
    time_out_after(60000);
    assert_true(value_of(ACTION_END_ATTEMPT));
}

TEST(a_repeated_signal_does_not_cut_the_grace_short_but_ctrl_c_does)
{
    begin();
    SEND(SIGNAL, .signal = SIGXCPU);
    assert_int_equal(value_of(ACTION_LEAVE_JOB), SIGXCPU);
    assert_int_equal(value_of(ACTION_SIGNAL_WORKERS), SIGTERM);
    SEND(SIGNAL, .signal = SIGTERM);
    assert_false(did(ACTION_KILL) || did(ACTION_SIGNAL_WORKERS) || did(ACTION_LOG_GRACE_TIME));
    SEND(SIGNAL, .signal = SIGINT);
    assert_true(did(ACTION_FORCE_LEAVE) && did(ACTION_KILL) && fsm.attempt.kill_requested);
    assert_int_equal(fsm.stop_signal, SIGXCPU);
}

TEST(time_spent_suspended_does_not_count)
{
    begin();
    SEND(SIGNAL, .signal = SIGTERM);
    now += 1000;
    SEND_BARE(SUSPEND);
    assert_true(fsm.wake_at == NEVER);
    now += 100000;
    SEND_BARE(RESUME);
    time_out_after(29000);
    assert_true(did(ACTION_KILL));
}

TEST(nothing_runs_in_a_suspended_job)
{
    reset();
    SEND_BARE(SUSPEND);
    SEND_BARE(PREPARE);
    assert_int_equal(actions.count, 0);
    SEND_BARE(RESUME);
    assert_true(did(ACTION_START_PREFLIGHT));
    SEND_BARE(PREFLIGHT_PASSED);
    SEND_BARE(SUSPEND);
    SEND_BARE(START);
    assert_true(position_of(ACTION_SUSPEND_WORKERS) > position_of(ACTION_START_WORKERS));
}

static struct runner_event random_event(uint64_t *seed)
{
    static const int signals[] = {SIGTERM, SIGINT, SIGHUP, SIGABRT};
    struct runner_event event = {0};
    event.kind = 1 + pick(seed, RUNNER_EVENT_COUNT - 1);
    event.signal = signals[pick(seed, COUNT_OF(signals))];
    event.cause = pick(seed, STOP_ON_REQUEST + 1);
    event.ends_job = pick(seed, 2);
    event.save_is_done = pick(seed, 2);
    event.may_restart = pick(seed, 2);
    event.failure = FAILURE_LOST_PEER + pick(seed, 3);
    event.completion = pick(seed, 3);
    event.leftovers = pick(seed, 3);
    /* Time passes more often than anything else happens, so that schedules get far. */
    if (pick(seed, 4) == 0)
        event.kind = RUNNER_EVENT_TIMER;
    return event;
}

static void check_step(const struct runner_fsm *before, struct runner_event event)
{
    bool had_attempt = runner_fsm_has_attempt(before), has_attempt = runner_fsm_has_attempt(&fsm);
    bool tree_is_gone =
        event.kind == RUNNER_EVENT_WORKERS_GONE && event.leftovers == LEFTOVERS_NONE;
    /* Each attempt starts once, after a preflight, moves forward, and ends once, with no process
     * left unless SIGKILL has had its time. */
    assert_int_equal(did(ACTION_START_WORKERS), !had_attempt && has_attempt);
    assert_true(!did(ACTION_START_WORKERS) || before->state == RUNNER_READY);
    assert_true(!has_attempt || fsm.state >= before->state);
    assert_int_equal(did(ACTION_END_ATTEMPT), had_attempt && !has_attempt);
    if (did(ACTION_END_ATTEMPT)) {
        assert_int_equal(position_of(ACTION_END_ATTEMPT), actions.count - 1);
        assert_true(tree_is_gone || (before->state == RUNNER_KILLING && now >= before->deadline));
    }
    /* Workers are only touched in the states for it. */
    assert_true(!did(ACTION_SIGNAL_WORKERS) || fsm.state == RUNNER_STOPPING);
    assert_true(!did(ACTION_SIGNAL_WORKERS) || fsm.attempt.signal != before->attempt.signal);
    assert_true(!did(ACTION_KILL) || fsm.state == RUNNER_KILLING);
    assert_true(!did(ACTION_REPORT_FAILURE) || runner_fsm_is_active(before));
    assert_true(!did(ACTION_START_PREFLIGHT) ||
                (fsm.state == RUNNER_PREFLIGHT && !fsm.is_suspended));
    /* Every wait has an end, and nothing else wakes the launcher. */
    if (fsm.paused_at == NEVER)
        assert_int_equal(fsm.wake_at != NEVER, fsm.state > RUNNER_RUNNING);
    assert_true(fsm.paused_at == NEVER || fsm.is_suspended);
}

/* With workers that never exit. */
static void check_that_a_stop_ends_the_attempt(void)
{
    SEND(SIGNAL, .signal = SIGTERM);
    for (int i = 0; runner_fsm_has_attempt(&fsm); i++) {
        assert_true(i < 4 && fsm.deadline != NEVER);
        now = clock_later(now, fsm.deadline);
        SEND_BARE(TIMER);
    }
}

/* runner_fsm_step() aborts on a pair that its table lacks. */
TEST(random_schedules_keep_the_invariants_and_reach_every_pair_of_state_and_event)
{
    bool reached[RUNNER_STATE_COUNT][RUNNER_EVENT_COUNT] = {0};
    for (uint64_t schedule = 0; schedule < 5000; schedule++) {
        uint64_t seed = schedule;
        begin();
        for (unsigned steps = pick(&seed, 200); steps > 0; steps--) {
            struct runner_fsm before = fsm;
            struct runner_event event = random_event(&seed);
            now += pick(&seed, pick(&seed, 2) ? 100 : 20000);
            reached[fsm.state][event.kind] = true;
            step(event);
            check_step(&before, event);
        }
        check_that_a_stop_ends_the_attempt();
    }
    for (int i = 0; i < RUNNER_STATE_COUNT; i++)
        for (int kind = RUNNER_EVENT_NONE + 1; kind < RUNNER_EVENT_COUNT; kind++)
            assert_true(reached[i][kind]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_running_job_needs_no_wake_up),
        cmocka_unit_test(a_victim_delays_the_stop_and_grace_ends_in_a_kill),
        cmocka_unit_test(the_cause_ends_the_wait_for_it),
        cmocka_unit_test(stuck_workers_are_killed_only_for_the_sake_of_a_restart),
        cmocka_unit_test(
            the_cause_of_a_stop_tells_a_hang_from_a_lost_node_and_lasts_for_one_attempt),
        cmocka_unit_test(completion_is_reported_once_and_servers_get_their_time),
        cmocka_unit_test(the_time_that_a_save_takes_is_not_grace_time),
        cmocka_unit_test(a_save_that_has_stalled_is_killed),
        cmocka_unit_test(leftovers_get_a_moment_and_a_wrapped_trainer_gets_the_grace_time),
        cmocka_unit_test(a_survivor_is_not_waited_for_without_end),
        cmocka_unit_test(a_repeated_signal_does_not_cut_the_grace_short_but_ctrl_c_does),
        cmocka_unit_test(time_spent_suspended_does_not_count),
        cmocka_unit_test(nothing_runs_in_a_suspended_job),
        cmocka_unit_test(
            random_schedules_keep_the_invariants_and_reach_every_pair_of_state_and_event),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
