/* Scenarios for the barrier state machine. Each compares a trace of the replies. */
#include "testing.h"

#include "base/buffer.h"
#include "ps/server/barrier.h"

enum {
    SERVERS = 2,
    WORKERS = 3,
};

enum member {
    S0,
    S1,
    W0,
    W1,
    W2,
    MEMBERS,
};

static struct barrier_set *barriers;
static struct barrier_request requests[MEMBERS];
static struct buffer trace;
static struct error error;
static millis now;
static int replied_job;

static void on_reply(void *context, int member, const struct barrier_reply *reply)
{
    static const char *const names[] = {"S0", "S1", "W0", "W1", "W2"};
    (void)context;
    assert_int_equal(reply->sequence, requests[member].sequence);
    replied_job = reply->job;
    buffer_add(&trace, names[member]);
    if (!reply->is_open)
        buffer_printf(&trace, " waits for %s", reply->missing);
    else if (reply->leader > 0)
        buffer_printf(&trace, " led by %d", reply->leader);
    if (reply->is_open && requests[member].at == BARRIER_STEP)
        buffer_printf(&trace, " step %d of %d", reply->step, reply->participants);
    for (int i = 0; i < reply->absent_count; i++)
        buffer_printf(&trace, " without %u", reply->absent[i]);
    if (reply->failure.kind)
        buffer_printf(&trace, " gets %s", reply->failure.message);
    buffer_add(&trace, "; ");
}

static bool assume_ended(void *context, const struct barrier_request *last)
{
    (void)context, (void)last;
    return true;
}

static void on_give_up(void *context, int worker)
{
    (void)context;
    buffer_printf(&trace, "W%d given up; ", worker);
}

#define expect(replies)                                    \
    do {                                                   \
        assert_string_equal(buffer_text(&trace), replies); \
        buffer_free(&trace);                               \
    } while (0)

static void restart_server_0(void)
{
    if (barriers)
        barrier_set_free(barriers);
    barriers = barrier_set_new(SERVERS, (struct barrier_handlers){.reply = on_reply,
                                                                  .has_ended = assume_ended,
                                                                  .give_up = on_give_up});
}

static void begin(void)
{
    buffer_free(&trace);
    restart_server_0();
    for (int i = 0; i < MEMBERS; i++)
        requests[i] = (struct barrier_request){.identity = (uint64_t)i + 1,
                                               .is_server = i < W0,
                                               .index = i < W0 ? i : i - W0,
                                               .workers = WORKERS,
                                               .at = BARRIER_NONE};
}

static void send_request(enum member member)
{
    assert_int_equal(barrier_set_on_request(barriers, &requests[member], now, &error), member);
    barrier_set_advance(barriers, now);
}

/* It has passed the barrier that it was at. */
static void arrive(enum member member, enum barrier_kind at)
{
    struct barrier_request *request = &requests[member];
    if (request->at < COUNTED_BARRIERS)
        request->passed[request->at]++;
    request->at = at;
    request->sequence++;
    send_request(member);
}

static void leave(enum member member)
{
    requests[member].is_leaving = true;
    arrive(member, BARRIER_NONE);
}

static void workers_arrive(enum barrier_kind at)
{
    for (enum member member = W0; member < MEMBERS; member++)
        arrive(member, at);
}

static void begin_training(void)
{
    begin();
    workers_arrive(BARRIER_WORKERS);
    expect("W0; W1; W2; ");
}

static millis pass_time(millis duration)
{
    return barrier_set_advance(barriers, now += duration);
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

TEST(a_request_can_ask_who_is_missing)
{
    begin();
    requests[W0].wants_missing = true;
    arrive(W0, BARRIER_ALL);
    arrive(S0, BARRIER_ALL);
    arrive(W2, BARRIER_ALL);
    send_request(W0);
    expect("W0 waits for workers 1-2 and servers 0-1; W0 waits for worker 1 and server 1; ");
}

TEST(the_first_worker_that_is_left_leads_and_its_failure_reaches_all_once)
{
    begin_training();
    error_set(&requests[W1].failure, ERROR_FAILED, "no disk");
    arrive(W1, BARRIER_WORKERS);
    arrive(W2, BARRIER_WORKERS);
    expect("");
    leave(W0);
    expect("W1 led by 1 gets no disk; W2 led by 1 gets no disk; ");
    requests[W1].failure.kind = 0;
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

TEST(a_worker_that_stays_disconnected_is_given_up_after_the_grace)
{
    begin_training();
    arrive(W0, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    barrier_set_on_disconnect(barriers, W2, now);
    millis due = now + DISCONNECT_GRACE_MS;
    assert_int_equal(pass_time(DISCONNECT_GRACE_MS - 1), due);
    expect("");
    assert_int_equal(pass_time(1), NEVER);
    expect("W2 given up; W0; W1; ");

    assert_int_equal(barrier_set_on_request(barriers, &requests[W2], now, &error), -1);
    assert_non_null(strstr(error.message, "the others have gone on without it"));
    arrive(W0, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    expect("W0; W1; ");
}

TEST(a_worker_that_missed_its_reply_gets_the_same_when_it_is_back)
{
    begin_training();
    arrive(W0, BARRIER_STEP);
    barrier_set_on_disconnect(barriers, W0, now);
    arrive(W1, BARRIER_STEP);
    leave(W2);
    arrive(W1, BARRIER_STEP);
    pass_time(DISCONNECT_GRACE_MS - 1);
    expect("W1 step 1 of 2 without 2; ");
    send_request(W0);
    assert_int_equal(pass_time(DISCONNECT_GRACE_MS), NEVER);
    expect("W0 step 1 of 2 without 2; ");
}

TEST(a_wait_that_was_cancelled_does_not_count)
{
    begin();
    arrive(W0, BARRIER_WORKERS);
    requests[W0].at = BARRIER_NONE;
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
    barrier_set_on_disconnect(barriers, W1, now);
    pass_time(RECONNECT_GRACE_MS);
    expect("");
    leave(W2);
    expect("S0; ");
    arrive(S0, BARRIER_END);
    expect("S0; S1; ");
}

TEST(a_new_server_0_continues_from_the_requests)
{
    begin_training();
    restart_server_0();
    send_request(W0); /* which missed the old one's reply */
    expect("");
    arrive(W1, BARRIER_WORKERS);
    expect("W0; ");
    arrive(W0, BARRIER_WORKERS);
    pass_time(RECONNECT_GRACE_MS - 1);
    expect("");
    pass_time(1);
    expect("W2 given up; W0; W1; ");
}

TEST(a_job_and_its_steps_keep_their_numbers_under_a_new_server_0)
{
    begin_training();
    int job = replied_job;
    for (int member = S0; member < MEMBERS; member++)
        requests[member].job = job;
    requests[W1].step = 7;
    restart_server_0();
    for (int member = W2; member >= W0; member--)
        arrive((enum member)member, BARRIER_STEP);
    expect("W0 step 8 of 3; W1 step 8 of 3; W2 step 8 of 3; ");
    assert_int_equal(replied_job, job);

    for (int member = W0; member < MEMBERS; member++)
        barrier_set_on_disconnect(barriers, member, now);
    requests[W0] = (struct barrier_request){
        .identity = 9, .is_server = false, .index = 0, .workers = 1, .at = BARRIER_NONE};
    arrive(W0, BARRIER_WORKERS);
    expect("W0; ");
    assert_int_not_equal(replied_job, job);
}

TEST(a_worker_that_is_slow_to_start_is_not_given_up)
{
    begin();
    arrive(W0, BARRIER_WORKERS);
    arrive(W1, BARRIER_WORKERS);
    assert_int_equal(pass_time(100 * RECONNECT_GRACE_MS), NEVER);
    expect("");
}

static void expect_refusal(struct barrier_request request, const char *text)
{
    assert_int_equal(barrier_set_on_request(barriers, &request, now, &error), -1);
    assert_contains(error.message, text);
}

TEST(an_unknown_worker_is_refused_until_the_last_job_has_gone)
{
    begin_training();
    expect_refusal((struct barrier_request){.identity = 9, .is_server = true, .index = SERVERS},
                   "the job has no server 2");
    expect_refusal(
        (struct barrier_request){
            .identity = 9, .is_server = false, .index = WORKERS, .workers = WORKERS},
        "the job has no worker 3");
    expect_refusal(
        (struct barrier_request){.identity = 9, .is_server = false, .index = 1, .workers = WORKERS},
        "3 workers already");
    expect_refusal(
        (struct barrier_request){.identity = 9, .is_server = false, .index = 0, .workers = 2},
        "as worker 0 of 2");
    for (int member = W0; member < MEMBERS; member++) {
        barrier_set_on_disconnect(barriers, member, now);
        requests[member] = (struct barrier_request){.identity = 9,
                                                    .is_server = false,
                                                    .index = member - W0,
                                                    .workers = 2,
                                                    .at = BARRIER_NONE};
    }
    arrive(W0, BARRIER_WORKERS);
    pass_time(RECONNECT_GRACE_MS);
    expect("");
    arrive(W1, BARRIER_WORKERS);
    expect("W0; W1; ");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_barrier_for_all_waits_for_servers_unless_they_are_stopping),
        cmocka_unit_test(a_request_can_ask_who_is_missing),
        cmocka_unit_test(the_first_worker_that_is_left_leads_and_its_failure_reaches_all_once),
        cmocka_unit_test(steps_go_on_without_a_worker_that_waits_elsewhere),
        cmocka_unit_test(a_worker_that_stays_disconnected_is_given_up_after_the_grace),
        cmocka_unit_test(a_worker_that_missed_its_reply_gets_the_same_when_it_is_back),
        cmocka_unit_test(a_wait_that_was_cancelled_does_not_count),
        cmocka_unit_test(servers_end_after_the_workers_and_after_server_0),
        cmocka_unit_test(a_new_server_0_continues_from_the_requests),
        cmocka_unit_test(a_job_and_its_steps_keep_their_numbers_under_a_new_server_0),
        cmocka_unit_test(a_worker_that_is_slow_to_start_is_not_given_up),
        cmocka_unit_test(an_unknown_worker_is_refused_until_the_last_job_has_gone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
