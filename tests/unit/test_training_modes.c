/* The training modes, through the public API, with workers and threads that run out of data. */
#include "ps/test_job.h"
#include "testing.h"

#include "base/alloc.h"

#define MODE(name) "\"threads\": 2, \"mode\": \"" name "\","

enum {
    THREADS = 3,
    STEPS = 4,
};

/* Thread t takes (t + 1) * STEPS steps. Every worker pushes the same, so that is also the mean. */
static void step_in_thread(lb_fleet *fleet, int thread)
{
    int sum = 0;
    for (int step = 0; step < (thread + 1) * STEPS; step++) {
        push_to_all(fleet, 1);
        require_ok(lb_step(fleet));
        sum += THREADS - step / STEPS;
        require(all_weights_are(fleet, (float)sum));
    }
    require_ok(lb_finish_steps(fleet));
}

static void step_in_threads(lb_fleet *fleet, int worker)
{
    (void)worker;
    require_ok(lb_set_step_threads(fleet, THREADS));
    in_threads(fleet, THREADS, step_in_thread);
}

TEST(the_threads_of_a_worker_meet_in_each_step_until_they_finish)
{
    run_job((struct test_job){
        .servers = 0, .workers = 1, .options = MODE("half_async"), .train = step_in_threads});
    run_job((struct test_job){
        .servers = 2, .workers = 2, .options = MODE("sync"), .train = step_in_threads});
}

static void step_alone(lb_fleet *fleet, int worker)
{
    if (worker == 0) {
        push_to_all(fleet, 1);
        require(all_weights_are(fleet, 0));
        require_ok(lb_step(fleet));
        require(all_weights_are(fleet, 1));
    }
    require_ok(lb_barrier_worker(fleet));
    push_to_all(fleet, 1);
    require_ok(lb_barrier_worker(fleet));
    require(all_weights_are(fleet, 3));
}

TEST(half_async_holds_pushes_until_a_step_or_a_barrier)
{
    run_job((struct test_job){
        .servers = 2, .workers = 2, .options = MODE("half_async"), .train = step_alone});
}

/* In any order but one that ends with the last worker, its push would be lost in the rounding. */
static void step_with_cancelling_pushes(lb_fleet *fleet, int worker)
{
    static const float pushes[] = {0x1p30F, -0x1p30F, 3};
    for (int step = 1; step <= 20; step++) {
        push_to_all(fleet, pushes[worker]);
        require_ok(lb_step(fleet));
        require(all_weights_are(fleet, (float)step));
    }
}

TEST(sync_averages_in_the_order_of_the_workers)
{
    run_job((struct test_job){
        .servers = 2, .workers = 3, .options = MODE("sync"), .train = step_with_cancelling_pushes});
}

/* The first worker leaves after one step, and the second waits at a barrier after two. */
static void step_unevenly(lb_fleet *fleet, int worker)
{
    static const float sums[] = {4, 4 + 5, 4 + 5 + 6};
    for (int step = 0; step < (int)COUNT_OF(sums) && step <= worker; step++) {
        push_to_all(fleet, 2 * (float)(worker + 1));
        require_ok(lb_step(fleet));
        require(all_weights_are(fleet, sums[step]));
    }
    if (worker == 0)
        return;
    require_ok(lb_barrier_worker(fleet));
    require(all_weights_are(fleet, sums[2]));
}

TEST(sync_averages_over_the_workers_that_still_have_data)
{
    run_job((struct test_job){
        .servers = 2, .workers = 3, .options = MODE("sync"), .train = step_unevenly});
}

static void train_copy(lb_fleet *fleet, int thread)
{
    float rows[SIZE];
    for (int step = 0; step < STEPS; step++) {
        require_ok(lb_pull(fleet, ROWS, all_keys(), KEYS, rows));
        push_to_all(fleet, (float)thread);
        require_ok(lb_step(fleet));
    }
}

static void train_copies(lb_fleet *fleet, int worker)
{
    (void)worker;
    float rows[SIZE];
    float elements[SIZE];
    in_threads(fleet, THREADS, train_copy);
    require_ok(lb_init_pserver_model(fleet, NULL, 0)); /* which drops the copies */
    require_ok(lb_pull(fleet, ROWS, all_keys(), KEYS, rows));
    require_ok(lb_dense_pull(fleet, ELEMENTS, elements, SIZE));
    require(all_are(rows, STEPS * (0 + 1 + 2)) && all_are(elements, STEPS * (0 + 1 + 2)));
}

TEST(geo_gives_the_servers_the_mean_of_the_workers_changes)
{
    run_job((struct test_job){.servers = 0,
                              .workers = 1,
                              .options = MODE("geo") "\"geo_steps\": 5,",
                              .train = train_copies});
    run_job((struct test_job){.servers = 2,
                              .workers = 2,
                              .options = MODE("geo") "\"geo_steps\": 99,",
                              .train = train_copies});
}

/* Each of the two sends half of what it has not sent yet: 4 of 8, then 6 of 12, then 7 of 14. */
static void sync_in_each_step(lb_fleet *fleet, int worker)
{
    (void)worker;
    for (int step = 0; step < 3; step++) {
        push_to_all(fleet, 8);
        require_ok(lb_step(fleet));
    }
    require_ok(lb_init_pserver_model(fleet, NULL, 0));
    require(all_weights_are(fleet, 2 * (4 + 6 + 7)));
}

TEST(what_a_geo_sync_does_not_send_is_left_for_the_next)
{
    run_job((struct test_job){.servers = 2,
                              .workers = 2,
                              .options = MODE("geo") "\"geo_steps\": 1,",
                              .train = sync_in_each_step});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_threads_of_a_worker_meet_in_each_step_until_they_finish),
        cmocka_unit_test(half_async_holds_pushes_until_a_step_or_a_barrier),
        cmocka_unit_test(sync_averages_in_the_order_of_the_workers),
        cmocka_unit_test(sync_averages_over_the_workers_that_still_have_data),
        cmocka_unit_test(geo_gives_the_servers_the_mean_of_the_workers_changes),
        cmocka_unit_test(what_a_geo_sync_does_not_send_is_left_for_the_next),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
