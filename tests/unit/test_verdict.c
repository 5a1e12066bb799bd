#include "testing.h"

#include "supervise/failure/root_cause.h"

#include <signal.h>

static struct worker_end victim(int place)
{
    return (struct worker_end){
        .order = place, .exit_code = 1, .diagnosis.symptom = SYMPTOM_PEER_LOST};
}

static struct worker_end stopped(int place)
{
    return (struct worker_end){.order = place, .signal = SIGTERM, .sent_signal = SIGTERM};
}

#define REACH(...)                                    \
    verdict_reach((struct worker_end[]){__VA_ARGS__}, \
                  COUNT_OF(((struct worker_end[]){__VA_ARGS__})), COMPANY_NONE)

TEST(a_job_that_was_only_stopped_has_no_cause)
{
    assert_int_equal(
        REACH(stopped(1), {.order = 2, .signal = SIGSEGV, .sent_signal = SIGTERM}).cause, -1);
}

TEST(the_first_real_failure_wins)
{
    struct verdict verdict =
        REACH(victim(1), {.order = 3, .exit_code = 4}, {.order = 2, .exit_code = 5}, stopped(4));
    assert_int_equal(verdict.cause, 2);
    assert_int_equal(verdict.status, 5);
    assert_true(bitset_has(&verdict.followed, 0));
    assert_true(bitset_has(&verdict.also_failed, 1));
    assert_true(bitset_has(&verdict.stopped, 3));
}

TEST(a_crash_that_took_long_to_finish_is_the_cause)
{
    struct verdict verdict =
        REACH(victim(1), stopped(2), {.order = 3, .signal = SIGSEGV, .sent_signal = SIGTERM});
    assert_int_equal(verdict.cause, 2);
    assert_int_equal(verdict.status, 128 + SIGSEGV);
}

TEST(a_killed_rank_is_no_victim_whatever_it_printed)
{
    assert_int_equal(
        REACH(victim(1), {.order = 2, .signal = SIGKILL, .diagnosis.symptom = SYMPTOM_PEER_LOST})
            .cause,
        1);
}

TEST(a_broken_download_explains_the_frameworks_errors)
{
    assert_int_equal(
        REACH(victim(1), {.order = 2, .exit_code = 1, .diagnosis.symptom = SYMPTOM_CONNECTION})
            .cause,
        1);
}

TEST(a_rank_that_left_early_is_the_cause_with_its_victims_status)
{
    struct verdict verdict = REACH(victim(1), {.order = 2});
    assert_int_equal(verdict.reason, REASON_LEFT_EARLY);
    assert_int_equal(verdict.cause, 1);
    assert_int_equal(verdict.witness, 0);
    assert_int_equal(verdict.status, 1);
}

TEST(one_real_failure_is_found_among_any_victims_in_any_order)
{
    enum {
        COUNT = 6
    };
    uint64_t seed = 6;
    for (int round = 0; round < 2000; round++) {
        struct worker_end ends[COUNT];
        int shift = (int)pick(&seed, COUNT);
        int cause = (int)pick(&seed, COUNT);
        for (int i = 0; i < COUNT; i++) {
            struct worker_end kinds[] = {
                victim(0),
                stopped(0),
                {0},
                {.signal = SIGABRT, .diagnosis.symptom = SYMPTOM_PEER_LATE}};
            ends[i] = i == cause ? (struct worker_end){.exit_code = 9}
                                 : kinds[pick(&seed, COUNT_OF(kinds))];
            ends[i].order = 1 + (i + shift) % COUNT;
        }
        struct verdict verdict = verdict_reach(ends, COUNT, COMPANY_NONE);
        assert_int_equal(verdict.cause, cause);
        assert_int_equal(verdict.status, 9);
        assert_int_equal(bitset_count(&verdict.also_failed), 0);
    }
}

static struct worker_end raised(millis at, bool is_own)
{
    return (struct worker_end){.order = 1,
                               .exit_code = 1,
                               .began_after = at,
                               .began_by = at,
                               .diagnosis = {.exception = "E", .is_own = is_own}};
}

TEST(wording_decides_only_between_errors_that_began_together)
{
    assert_int_equal(REACH(raised(1000, false), raised(1050, true)).cause, 1);
    assert_int_equal(REACH(raised(1000, false), raised(1500, true)).cause, 0);
    struct worker_end unprinted = raised(1500, true);
    unprinted.began_after = 500;
    assert_int_equal(REACH(raised(1000, false), unprinted).cause, 1);
    struct worker_end late = raised(9000, false);
    assert_int_equal(REACH(victim(1), late).cause, 1);
}

TEST(the_first_to_raise_is_found_however_the_others_end)
{
    enum {
        COUNT = 6
    };
    uint64_t seed = 13;
    for (int round = 0; round < 2000; round++) {
        struct worker_end ends[COUNT];
        int cause = (int)pick(&seed, COUNT);
        for (int i = 0; i < COUNT; i++) {
            ends[i] = raised(i == cause ? 1000 : 1200 + pick(&seed, 5000), pick(&seed, 2));
            if (i != cause)
                ends[i].diagnosis.symptom = (enum symptom)pick(&seed, SYMPTOM_PEER_LATE + 1);
        }
        ends[cause].had_raised = true;
        ends[cause].order = COUNT;
        ends[cause].signal = ends[cause].sent_signal = SIGTERM;
        struct verdict verdict = verdict_reach(ends, COUNT, COMPANY_NONE);
        assert_int_equal(verdict.cause, cause);
        assert_int_equal(verdict.reason, REASON_STUCK_RAISING);
        assert_int_equal(verdict.status, 1);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_that_was_only_stopped_has_no_cause),
        cmocka_unit_test(the_first_real_failure_wins),
        cmocka_unit_test(a_crash_that_took_long_to_finish_is_the_cause),
        cmocka_unit_test(a_killed_rank_is_no_victim_whatever_it_printed),
        cmocka_unit_test(a_broken_download_explains_the_frameworks_errors),
        cmocka_unit_test(a_rank_that_left_early_is_the_cause_with_its_victims_status),
        cmocka_unit_test(one_real_failure_is_found_among_any_victims_in_any_order),
        cmocka_unit_test(wording_decides_only_between_errors_that_began_together),
        cmocka_unit_test(the_first_to_raise_is_found_however_the_others_end),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
