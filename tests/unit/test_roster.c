/* Scenarios for server 0's roster. Each compares a trace of the answers that were given. */
#include "testing.h"

#include "base/buffer.h"
#include "ps/server/roster.h"

enum {
    SERVERS = 2,
    WORKERS = 3,
};

enum seat {
    S0,
    S1,
    W0,
    W1,
    W2,
    SEATS,
};

static struct roster *roster;
static struct standing standings[SEATS];
static struct buffer trace;
static struct error error;
static millis now;
static int answered_job;

static void note_answer(void *context, int seat, const struct passage *passage)
{
    static const char *const names[] = {"S0", "S1", "W0", "W1", "W2"};
    (void)context;
    assert_int_equal(passage->ticket, standings[seat].ticket);
    answered_job = passage->job;
    buffer_add(&trace, names[seat]);
    if (!passage->is_open)
        buffer_printf(&trace, " waits for %s", passage->missing);
    else if (passage->leader > 0)
        buffer_printf(&trace, " led by %d", passage->leader);
    if (passage->is_open && standings[seat].at == BARRIER_STEP)
        buffer_printf(&trace, " step %d of %d", passage->step, passage->takers);
    for (int i = 0; i < passage->absent_count; i++)
        buffer_printf(&trace, " without %u", passage->absent[i]);
    if (passage->news.kind)
        buffer_printf(&trace, " hears %s", passage->news.message);
    buffer_add(&trace, "; ");
}

static bool assume_ended(void *context, const struct standing *last)
{
    (void)context, (void)last;
    return true;
}

static void note_giving_up(void *context, int worker)
{
    (void)context;
    buffer_printf(&trace, "W%d given up; ", worker);
}

#define expect(answers)                                    \
    do {                                                   \
        assert_string_equal(buffer_text(&trace), answers); \
        buffer_free(&trace);                               \
    } while (0)

static void replace_roster(void)
{
    if (roster)
        roster_free(roster);
    roster = roster_new(SERVERS, (struct roster_handlers){.answer = note_answer,
                                                          .has_ended = assume_ended,
                                                          .give_up = note_giving_up});
}

static void begin(void)
{
    buffer_free(&trace);
    replace_roster();
    for (int i = 0; i < SEATS; i++)
        standings[i] = (struct standing){(uint64_t)i + 1, i < W0, i < W0 ? i : i - W0, WORKERS,
                                         .at = BARRIER_NONE};
}

static void tell(enum seat seat)
{
    assert_int_equal(roster_hear(roster, &standings[seat], now, &error), seat);
    roster_settle(roster, now);
}

/* It has passed the barrier that it was at. */
static void arrive(enum seat seat, enum barrier at)
{
    struct standing *standing = &standings[seat];
    if (standing->at < COUNTED_BARRIERS)
        standing->passed[standing->at]++;
    standing->at = at;
    standing->ticket++;
    tell(seat);
}

static void leave(enum seat seat)
{
    standings[seat].is_leaving = true;
    arrive(seat, BARRIER_NONE);
}

static void workers_arrive(enum barrier at)
{
    for (enum seat seat = W0; seat < SEATS; seat++)
        arrive(seat, at);
}

static void begin_training(void)
{
    begin();
    workers_arrive(BARRIER_WORKERS);
    expect("W0; W1; W2; ");
}

static millis pass_time(millis duration)
{
    return roster_settle(roster, now += duration);
}

TEST(the_barrier_for_all_waits_for_servers_unless_they_are_stopping)
{
    begin();
    workers_arrive(BARRIER_ALL);
    arrive(S0, BARRIER_ALL);
    expect("");
    arrive(S1, BARRIER_ALL);
    expect("S0; S1; W0; W1; W2; ");
    leave(S0);
    workers_arrive(BARRIER_ALL);
    expect("");
    leave(S1);
    expect("W0; W1; W2; ");
}

TEST(one_that_asks_is_told_who_is_missing)
{
    begin();
    standings[W0].asks = true;
    arrive(W0, BARRIER_ALL);
    arrive(S0, BARRIER_ALL);
    arrive(W2, BARRIER_ALL);
    tell(W0);
    expect("W0 waits for workers 1-2 and servers 0-1; W0 waits for worker 1 and server 1; ");
}

TEST(the_first_worker_that_is_left_leads_and_its_news_reaches_all_once)
{
    begin_training();
    error_set(&standings[W1].news, ERROR_FAILED, "no disk");
    arrive(W1, BARRIER_WORKERS);
    arrive(W2, BARRIER_WORKERS);
    expect("");
    leave(W0);
    expect("W1 led by 1 hears no disk; W2 led by 1 hears no disk; ");
    standings[W1].news.kind = 0;
    arrive(W2, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    expect("W1 led by 1; W2 led by 1; ");
}

TEST(steps_go_on_without_a_worker_that_waits_elsewhere)
{
    begin_training();
    workers_arrive(BARRIER_STEP);
    expect("W0 step 1 of 3; W1 step 1 of 3; W2 step 1 of 3; ");
    arrive(W0, BARRIER_STEP);
    arrive(W2, BARRIER_STEP);
    expect("");
    arrive(W1, BARRIER_WORKERS);
    expect("W0 step 2 of 2 without 1; W2 step 2 of 2 without 1; ");
    leave(W2);
    arrive(W0, BARRIER_STEP);
    arrive(W0, BARRIER_WORKERS);
    expect("W0 step 3 of 1 without 1 without 2; W0; W1; ");
}

TEST(a_worker_whose_line_stays_broken_is_given_up_after_the_grace)
{
    begin_training();
    arrive(W0, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    roster_lose(roster, W2, now);
    millis due = now + ABSENCE_GRACE;
    assert_int_equal(pass_time(ABSENCE_GRACE - 1), due);
    expect("");
    assert_int_equal(pass_time(1), NEVER);
    expect("W2 given up; W0; W1; ");

    assert_int_equal(roster_hear(roster, &standings[W2], now, &error), -1);
    assert_non_null(strstr(error.message, "the others have gone on without it"));
    arrive(W0, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    expect("W0; W1; ");
}

TEST(a_worker_that_missed_its_answer_gets_the_same_when_it_is_back)
{
    begin_training();
    arrive(W0, BARRIER_STEP);
    roster_lose(roster, W0, now);
    arrive(W1, BARRIER_STEP);
    leave(W2);
    arrive(W1, BARRIER_STEP);
    pass_time(ABSENCE_GRACE - 1);
    expect("W1 step 1 of 2 without 2; ");
    tell(W0);
    assert_int_equal(pass_time(ABSENCE_GRACE), NEVER);
    expect("W0 step 1 of 2 without 2; ");
}

TEST(a_wait_that_was_called_off_does_not_count)
{
    begin();
    arrive(W0, BARRIER_WORKERS);
    standings[W0].at = BARRIER_NONE;
    arrive(W0, BARRIER_NONE);
    arrive(W1, BARRIER_WORKERS);
    arrive(W2, BARRIER_WORKERS);
    expect("");
    arrive(W0, BARRIER_WORKERS);
    expect("W0; W1; W2; ");
}

TEST(servers_end_after_the_workers_and_after_server_0)
{
    begin_training();
    arrive(S1, BARRIER_END);
    arrive(S0, BARRIER_TRAINED);
    leave(W0);
    leave(W1);
    roster_lose(roster, W1, now);
    pass_time(RETURN_GRACE);
    expect("");
    leave(W2);
    expect("S0; ");
    arrive(S0, BARRIER_END);
    expect("S0; S1; ");
}

TEST(a_new_roster_carries_on_from_the_standings)
{
    begin_training();
    replace_roster();
    tell(W0); /* which missed the old one's answer */
    expect("");
    arrive(W1, BARRIER_WORKERS);
    expect("W0; ");
    arrive(W0, BARRIER_WORKERS);
    pass_time(RETURN_GRACE - 1);
    expect("");
    pass_time(1);
    expect("W2 given up; W0; W1; ");
}

TEST(a_job_and_its_steps_keep_their_numbers_under_a_new_roster)
{
    begin_training();
    int job = answered_job;
    for (int seat = S0; seat < SEATS; seat++)
        standings[seat].job = job;
    standings[W1].step = 7;
    replace_roster();
    for (int seat = W2; seat >= W0; seat--)
        arrive(seat, BARRIER_STEP);
    expect("W0 step 8 of 3; W1 step 8 of 3; W2 step 8 of 3; ");
    assert_int_equal(answered_job, job);

    for (int seat = W0; seat < SEATS; seat++)
        roster_lose(roster, seat, now);
    standings[W0] = (struct standing){9, false, 0, 1, .at = BARRIER_NONE};
    arrive(W0, BARRIER_WORKERS);
    expect("W0; ");
    assert_int_not_equal(answered_job, job);
}

TEST(a_worker_that_is_slow_to_start_is_not_given_up)
{
    begin();
    arrive(W0, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    assert_int_equal(pass_time(100 * RETURN_GRACE), NEVER);
    expect("");
}

static void expect_no_seat(struct standing standing, const char *words)
{
    assert_int_equal(roster_hear(roster, &standing, now, &error), -1);
    assert_contains(error.message, words);
}

TEST(a_stranger_is_refused_until_the_last_job_has_gone)
{
    begin_training();
    expect_no_seat((struct standing){9, true, SERVERS}, "the job has no server 2");
    expect_no_seat((struct standing){9, false, WORKERS, WORKERS}, "the job has no worker 3");
    expect_no_seat((struct standing){9, false, 1, WORKERS}, "3 workers already");
    expect_no_seat((struct standing){9, false, 0, 2}, "as worker 0 of 2");
    for (int seat = W0; seat < SEATS; seat++) {
        roster_lose(roster, seat, now);
        standings[seat] = (struct standing){9, false, seat - W0, 2, .at = BARRIER_NONE};
    }
    arrive(W0, BARRIER_WORKERS);
    pass_time(RETURN_GRACE);
    expect("");
    arrive(W1, BARRIER_WORKERS);
    expect("W0; W1; ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_barrier_for_all_waits_for_servers_unless_they_are_stopping),
        cmocka_unit_test(one_that_asks_is_told_who_is_missing),
        cmocka_unit_test(the_first_worker_that_is_left_leads_and_its_news_reaches_all_once),
        cmocka_unit_test(steps_go_on_without_a_worker_that_waits_elsewhere),
        cmocka_unit_test(a_worker_whose_line_stays_broken_is_given_up_after_the_grace),
        cmocka_unit_test(a_worker_that_missed_its_answer_gets_the_same_when_it_is_back),
        cmocka_unit_test(a_wait_that_was_called_off_does_not_count),
        cmocka_unit_test(servers_end_after_the_workers_and_after_server_0),
        cmocka_unit_test(a_new_roster_carries_on_from_the_standings),
        cmocka_unit_test(a_job_and_its_steps_keep_their_numbers_under_a_new_roster),
        cmocka_unit_test(a_worker_that_is_slow_to_start_is_not_given_up),
        cmocka_unit_test(a_stranger_is_refused_until_the_last_job_has_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
