#include "testing.h"

#include "base/alloc.h"
#include "job/early_error.h"
#include "job/restarts.h"
#include "supervise/failure/early_failures.h"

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

TEST(no_window_ever_holds_more_restarts_than_the_budget)
{
    enum {
        WINDOW = 10000,
        FAILURES = 600
    };
    for (uint64_t seed = 1; seed <= 60; seed++) {
        struct restart_config config = {.max_restarts = (int)seed, .window = WINDOW};
        millis restarted_at[FAILURES] = {0};
        millis now = 1;
        uint64_t random = seed;
        count = (struct restart_count){0};
        for (int failure = 0; failure < FAILURES; failure++) {
            now += pick(&random, (pick(&random, 4) ? 1U : 4U) * WINDOW / (unsigned)seed);
            int restarts = count.restarts;
            int within = 0;
            for (int i = 0; i < restarts; i++)
                within += restarted_at[i] + WINDOW > now;
            int used = restarts_used(&count, &config, now);
            /* Only a budget that is too large to keep each time apart refills late. */
            assert_in_range(used, within,
                            within + (seed <= MAX_RESTART_GROUPS ? 0 : (int)seed / 4));
            struct failed_attempt attempt = {.status = 1, .ended_at = now};
            bool is_restarted = restart_decide(&count, &config, attempt).outcome == OUTCOME_OPEN;
            assert_int_equal(is_restarted, used < config.max_restarts);
            assert_int_equal(count.restarts, restarts + is_restarted);
            restarted_at[restarts] = now;
        }
        assert_true(count.restarts > 3 * config.max_restarts);
    }
}

TEST(a_repeated_error_ends_the_job_with_its_usual_status)
{
    struct restart_config config = {.max_restarts = 5, .rerun_status = 102, .failure_status = 101};
    struct failed_attempt attempt = {.status = 1, .is_repeated = true};
    count = (struct restart_count){0};
    struct restart_decision decision = restart_decide(&count, &config, attempt);
    assert_true(decision.outcome == OUTCOME_FAILED && decision.status == 101 &&
                decision.is_repeated);
    struct failed_attempt rerun = {.status = 102, .is_repeated = true};
    assert_int_equal(restart_decide(&count, &config, rerun).outcome, OUTCOME_OPEN);
    config.always = true;
    assert_int_equal(restart_decide(&count, &config, attempt).outcome, OUTCOME_OPEN);
}

/* Of a job with two ranks on each node. */
static struct early_error error_of(int rank, const char *text)
{
    struct early_error error = {1, "", rank, rank % 2, rank / 2, 700 + rank};
    early_error_set_text(&error, text, rank < 2 ? "gpu9" : "gpu10");
    return error;
}

TEST(errors_are_the_same_but_for_what_names_their_own_worker)
{
    static const struct {
        bool are_same;
        const char *of_rank_0, *of_rank_11;
    } cases[] = {
        {true, "ValueError: 3 is not 1", "ValueError: 3 is not 1"},
        {true, "OSError: no shard_0.bin on cuda:0 of node 0",
         "OSError: no shard_11.bin on cuda:1 of node 5"},
        {true, "E: process 700 on gpu9", "E: process 711 on gpu10"},
        {true, "TypeError: <Net object at 0x7f3a5c10>",
         "TypeError: <Net object at 0x55d0c0ffee00>"},
        {true, "09:59:59,900 ERROR no /tmp/tmpa_3k/x", "10:00:00,004 ERROR no /tmp/tmp77zq/x"},
        {false, "E: no batch 40", "E: no batch 41"},
        {false, "E: no batch 0", "E: no batch 2"},
        {false, "KeyError: 'a'", "KeyError: 'b'"},
        {false, "KeyError", "KeyError: 'b'"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct early_error a = error_of(0, cases[i].of_rank_0);
        struct early_error b = error_of(11, cases[i].of_rank_11);
        assert_int_equal(early_errors_match(&a, &b), cases[i].are_same);
        assert_int_equal(early_errors_match(&b, &a), cases[i].are_same);
        b.status++;
        assert_false(early_errors_match(&a, &b));
    }
}

TEST(an_error_is_repeated_only_when_all_ranks_have_it_again)
{
    /* A letter for the error of each rank, "-" if it was stopped, and "+" for progress. */
    static const struct {
        const char *ranks;
        bool is_repeated;
    } attempts[] = {{"-a-"}, {"aaa", true}, {"bbb"}, {"bb-"}, {"bab"},      {"bbb"},
                    {"b+b"}, {"bbb"},       {"---"}, {"bbb"}, {"bbb", true}};
    struct early_history history = {0};
    for (size_t i = 0; i < COUNT_OF(attempts); i++) {
        struct early_failures all = {0};
        for (int rank = 0; rank < 3; rank++) {
            char letter = attempts[i].ranks[rank];
            struct early_failures one = {.is_ruled_out = letter == '+'};
            if (letter >= 'a')
                one = (struct early_failures){
                    false, false, error_of(rank, (char[]){letter, 0}), {{1}}};
            early_failures_add(&all, &one);
        }
        assert_int_equal(early_history_add(&history, &all, &(struct role_counts){{3, 1}}),
                         attempts[i].is_repeated);
    }
}

TEST(logged_steps_are_progress_and_settings_are_not)
{
    static const char *const progress[] = {
        "step 1: x\n",
        "{'loss': 0.69, 'epoch': 0.1}\n",
        "[rank0]: train_loss=0.5\n",
        "Epoch [2/10]\n",
        "iter 40\n",
        " 3%|#| 3/100 [00:01<00:30, 3.10it/s]\n",
        "Schritt 9\nSchritt 10\nSchritt 11\n",
        "Traceback (most recent call last):\nE\nstep 5\nTraceback (most recent call last):\n",
    };
    static const char *const none[] = {
        "",
        "Epoch 1/10\nstep 0\n",
        "max_steps=100 epochs: 3 warmup_iters 5 loss: mse\n",
        " 0%| | 0/100 [00:00<?, ?it/s]\n",
        "warning 1\nwarning 1\nwarning 1\n",
        "Traceback (most recent call last):\n    loss = 0.5 * eror\nNameError: eror\n"};
    for (size_t i = 0; i < COUNT_OF(progress); i++)
        assert_int_not_equal(progress_in_output(progress[i]), PROGRESS_NONE);
    for (size_t i = 0; i < COUNT_OF(none); i++)
        assert_int_equal(progress_in_output(none[i]), PROGRESS_NONE);
}

TEST(only_errors_with_no_sign_of_a_passing_fault_count)
{
    const char *passing[] = {"RuntimeError: An error occurred (SlowDown): reduce your request rate",
                             "RuntimeError: CUDA error: system not yet initialized",
                             "sqlite3.OperationalError: no", "OSError: [Errno 28]", "MemoryError"};
    const char *lasting[] = {
        "RuntimeError: boom",         "Exception: bad",
        "ConfigError: no model.Name", "RuntimeError: mat1 and mat2 shapes cannot be multiplied",
        "KeyError: 'timeout'",        "train.py: no such option"};
    for (size_t i = 0; i < COUNT_OF(passing); i++)
        assert_true(error_may_be_transient(passing[i]));
    for (size_t i = 0; i < COUNT_OF(lasting); i++)
        assert_false(error_may_be_transient(lasting[i]));
}

TEST(a_long_start_on_another_node_excuses_all_but_errors_in_the_code)
{
    for (int is_typo = 0; is_typo < 2; is_typo++) {
        struct early_failures sum = {.may_have_progressed = true}, more = {.error.status = 1};
        early_error_set_text(&more.error, is_typo ? "NameError: x" : "ValueError: x", "");
        early_failures_add(&sum, &more);
        assert_int_equal(sum.is_ruled_out, !is_typo);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_crash_loop_backs_off_and_a_steady_run_resets_it),
        cmocka_unit_test(the_budget_is_exact_and_a_rerun_is_free),
        cmocka_unit_test(a_fatal_status_or_finished_trainers_end_the_job),
        cmocka_unit_test(no_window_ever_holds_more_restarts_than_the_budget),
        cmocka_unit_test(a_repeated_error_ends_the_job_with_its_usual_status),
        cmocka_unit_test(errors_are_the_same_but_for_what_names_their_own_worker),
        cmocka_unit_test(an_error_is_repeated_only_when_all_ranks_have_it_again),
        cmocka_unit_test(logged_steps_are_progress_and_settings_are_not),
        cmocka_unit_test(only_errors_with_no_sign_of_a_passing_fault_count),
        cmocka_unit_test(a_long_start_on_another_node_excuses_all_but_errors_in_the_code),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
