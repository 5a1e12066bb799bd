/* The public API under many threads: calls, tickets, checkpoints and stopping. */
#include "ps/test_job.h"
#include "scratch.h"
#include "testing.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>

#define TWO_THREADS "\"threads\": 2,"
#define PERIODIC_SAVES "\"checkpoint_dir\": \"kept\", \"checkpoint_interval\": 0.005,"

enum {
    THREADS = 3,
    PUSHES = 10,
    TICKETS = 80, /* pairs of them, which is more than may be open */
};

static void push_often(lb_fleet *fleet, int thread)
{
    float *ones = filled_with(1);
    for (int i = 0; i < PUSHES; i++) {
        lb_ticket *ticket;
        require_ok(lb_push_async(fleet, ROWS, all_keys(), KEYS, ones, &ticket));
        require_ok(lb_dense_push(fleet, ELEMENTS, ones, SIZE));
        require_ok(lb_wait(ticket));
        push_to_all(fleet, (float)thread);
    }
    free(ones);
}

static void push_from_threads(lb_fleet *fleet, int worker)
{
    float *initial = filled_with(worker ? 99 : -1);
    require_ok(lb_init_pserver_model(fleet, &(lb_dense_values){ELEMENTS, initial, SIZE}, 1));
    if (worker == 0)
        require_ok(lb_push(fleet, ROWS, all_keys(), KEYS, initial));
    in_threads(fleet, THREADS, push_often);
    require_ok(lb_barrier_worker(fleet));
    require(all_weights_are(fleet, (float)(lb_worker_num(fleet) * PUSHES * (1 + 2 + 3) - 1)));
    free(initial);
}

TEST(no_push_of_any_thread_is_lost)
{
    run_job((struct test_job){
        .servers = 0, .workers = 1, .options = TWO_THREADS, .train = push_from_threads});
    run_job((struct test_job){.servers = 2,
                              .workers = 2,
                              .options = TWO_THREADS "\"encrypt\": true,",
                              .train = push_from_threads});
    run_job((struct test_job){.servers = 2,
                              .workers = 1,
                              .options = TWO_THREADS PERIODIC_SAVES,
                              .train = push_from_threads});
}

static void order_tickets(lb_fleet *fleet, int worker)
{
    (void)worker;
    static float pulled[TICKETS][SIZE];
    lb_ticket *tickets[TICKETS][2];
    float *ones = filled_with(1);
    for (int i = 0; i < TICKETS; i++) {
        require_ok(lb_push_async(fleet, ROWS, all_keys(), KEYS, ones, &tickets[i][0]));
        require_ok(lb_pull_async(fleet, ROWS, all_keys(), KEYS, pulled[i], &tickets[i][1]));
    }
    require_ok(lb_dense_push(fleet, ELEMENTS, ones, SIZE));
    for (int i = TICKETS; i-- > 0;) {
        require(lb_ticket_is_done(tickets[i][0]) && lb_ticket_is_done(tickets[i][1]));
        require(lb_wait(tickets[i][1]) == LB_OK && lb_wait(tickets[i][0]) == LB_OK);
        require(all_are(pulled[i], (float)i + 1));
    }
    ones[SIZE - 1] = NAN;
    require_ok(lb_push_async(fleet, ROWS, all_keys(), KEYS, ones, &tickets[0][0]));
    require_ok(lb_peek_async(fleet, ROWS, all_keys(), KEYS, pulled[0], &tickets[0][1]));
    require(lb_wait(tickets[0][0]) == LB_INVALID && strstr(lb_last_error(), "NaN"));
    require(lb_wait(tickets[0][1]) == LB_OK && all_are(pulled[0], TICKETS));
    free(ones);
}

TEST(tickets_are_done_in_order_and_each_has_its_own_result)
{
    run_job((struct test_job){
        .servers = 0, .workers = 1, .options = TWO_THREADS, .train = order_tickets});
}

static atomic_int begun, applied, savers_left;
static int least[2], most[2];

static void save_often(lb_fleet *fleet, int saver)
{
    for (int i = 0; i < 4; i++) {
        least[saver] = applied;
        require_ok(lb_save(fleet, "model", LB_ALL_TABLES, i ? LB_SAVE_INCREMENTAL : 0, 2));
        most[saver] = begun;
    }
    savers_left--;
}

/* New rows make the tables grow, and so move, under the saves. */
static void push_while_others_save(lb_fleet *fleet)
{
    uint64_t fresh[200];
    float rows[COUNT_OF(fresh) * WIDTH];
    do {
        uint64_t round = (uint64_t)begun++;
        push_to_all(fleet, 1);
        applied++;
        for (size_t i = 0; i < COUNT_OF(fresh); i++)
            fresh[i] = 1 + round * COUNT_OF(fresh) + i;
        require_ok(lb_pull(fleet, ROWS, fresh, COUNT_OF(fresh), rows));
    } while (savers_left > 0);
}

static void push_or_save(lb_fleet *fleet, int thread)
{
    if (thread < 2)
        save_often(fleet, thread);
    else
        push_while_others_save(fleet);
}

static void require_between_saves(const float *values)
{
    float lowest = (float)(least[0] > least[1] ? least[0] : least[1]);
    float highest = (float)(most[0] > most[1] ? most[0] : most[1]);
    for (size_t i = 0; i < SIZE; i++)
        require(values[i] >= lowest && values[i] <= highest);
}

static void save_during_pushes(lb_fleet *fleet, int worker)
{
    (void)worker;
    float values[SIZE];
    begun = applied = 1;
    savers_left = 2;
    push_to_all(fleet, 1);
    in_threads(fleet, 4, push_or_save);
    require(all_weights_are(fleet, (float)applied));
    require_ok(lb_save(fleet, "last", LB_ALL_TABLES, 0, 0));

    require_ok(lb_load(fleet, "model", LB_ALL_TABLES, 0));
    require_ok(lb_dense_pull(fleet, ELEMENTS, values, SIZE));
    require_between_saves(values);
    require_ok(lb_peek(fleet, ROWS, all_keys(), KEYS, values));
    require_between_saves(values);
    for (size_t i = 0; i < SIZE; i += WIDTH)
        require(values[i] == values[i + 1]);
}

static void load_last(lb_fleet *fleet, int worker)
{
    (void)worker;
    require_ok(lb_load(fleet, "last", LB_ALL_TABLES, 0));
    require(all_weights_are(fleet, (float)applied));
}

TEST(a_save_during_pushes_has_all_that_came_before_it_and_no_torn_row)
{
    run_job((struct test_job){
        .servers = 2, .workers = 1, .options = TWO_THREADS, .train = save_during_pushes});
    run_job((struct test_job){
        .servers = 3, .workers = 2, .options = "\"threads\": 1,", .train = load_last});
}

static atomic_bool is_loading;

static void load_or_read(lb_fleet *fleet, int thread)
{
    float rows[SIZE];
    for (int i = 0; thread == 0 && i < 6; i++) {
        require_ok(lb_load(fleet, i % 2 ? "one" : "two", LB_ALL_TABLES, i % 3 ? 0 : LB_LOAD_MERGE));
        require_ok(lb_shrink(fleet, LB_ALL_TABLES));
    }
    if (thread == 0)
        is_loading = false;
    do {
        require_ok(lb_pull(fleet, ROWS, all_keys(), KEYS, rows));
        for (size_t i = 0; i < SIZE; i++)
            require(rows[i] == 1 || rows[i] == 2);
    } while (is_loading);
}

static void load_during_pulls(lb_fleet *fleet, int worker)
{
    (void)worker;
    push_to_all(fleet, 1);
    require_ok(lb_save(fleet, "one", LB_ALL_TABLES, 0, 0));
    push_to_all(fleet, 1);
    require_ok(lb_save(fleet, "two", LB_ALL_TABLES, 0, 0));
    is_loading = true;
    in_threads(fleet, THREADS, load_or_read);
    require(all_weights_are(fleet, 1));
}

TEST(a_pull_during_a_load_reads_the_old_row_or_the_new)
{
    run_job((struct test_job){
        .servers = 0, .workers = 1, .options = TWO_THREADS, .train = load_during_pulls});
}

static void remove_the_last_servers_rows(void)
{
    struct arena arena = {0};
    struct strlist names = dir_list(&arena, "model");
    require(unlink(arena_printf(&arena, "model/%s/table-0.part-3-of-4",
                                names.items[names.count - 1])) == 0);
    arena_free(&arena);
}

static void fail_to_load(lb_fleet *fleet, int worker)
{
    lb_statistics statistics;
    push_to_all(fleet, 1);
    require_ok(lb_save_together(fleet, "model", LB_ALL_TABLES, 0, 0));
    push_to_all(fleet, 1);
    if (worker == 1)
        remove_the_last_servers_rows();
    require(lb_load(fleet, "model", LB_ALL_TABLES, 0) == LB_FAILED);
    require(strstr(lb_last_error(), "table-0.part-3-of-4"));
    require(lb_save_together(fleet, "../outside", LB_ALL_TABLES, 0, 0) == LB_INVALID);
    require(all_weights_are(fleet, 4));
    require_ok(lb_clear(fleet, ROWS));
    require(lb_table_statistics(fleet, ROWS, &statistics) == LB_OK && statistics.rows == 0);
}

TEST(a_load_that_fails_on_one_server_fails_for_all_workers_and_changes_nothing)
{
    run_job((struct test_job){
        .servers = 2, .workers = 2, .options = TWO_THREADS, .train = fail_to_load});
}

static void stop_with_a_ticket_open(lb_fleet *fleet, int worker)
{
    lb_ticket *ticket;
    float *values = filled_with((float)worker + 1);
    require_ok(lb_dense_push(fleet, ELEMENTS, values, SIZE));
    require_ok(lb_push_async(fleet, ROWS, all_keys(), KEYS, values, &ticket));
    require_ok(worker ? lb_leave(fleet) : lb_stop(fleet));
    require_ok(lb_wait(ticket));
    require(lb_pull(fleet, ROWS, all_keys(), KEYS, values) == LB_INVALID);
    free(values);
}

static void find_both_pushes(lb_fleet *fleet, int worker)
{
    (void)worker;
    float *zeros = filled_with(0);
    require_ok(lb_init_pserver_model(fleet, &(lb_dense_values){ELEMENTS, zeros, SIZE}, 1));
    require(all_weights_are(fleet, 1 + 2));
    free(zeros);
}

TEST(servers_save_when_all_have_stopped_and_the_next_job_goes_on_from_there)
{
    const char *options = TWO_THREADS "\"checkpoint_dir\": \"kept\",";
    run_job((struct test_job){
        .servers = 2, .workers = 2, .options = options, .train = stop_with_a_ticket_open});
    run_job((struct test_job){
        .servers = 0, .workers = 1, .options = options, .train = find_both_pushes});
}

static pthread_barrier_t all_have_pushed;

static void push_or_stop(lb_fleet *fleet, int thread)
{
    float *ones = filled_with(1);
    push_to_all(fleet, 1);
    pthread_barrier_wait(&all_have_pushed);
    if (thread == 0)
        require_ok(lb_stop(fleet));
    while (lb_push(fleet, ROWS, all_keys(), KEYS, ones) == LB_OK)
        continue;
    require(*lb_last_error());
    free(ones);
}

static void stop_during_pushes(lb_fleet *fleet, int worker)
{
    (void)worker;
    pthread_barrier_init(&all_have_pushed, NULL, THREADS);
    in_threads(fleet, THREADS, push_or_stop);
    pthread_barrier_destroy(&all_have_pushed);
}

TEST(threads_that_push_on_while_another_stops_get_an_error)
{
    run_job((struct test_job){
        .servers = 0, .workers = 1, .options = TWO_THREADS, .train = stop_during_pushes});
    run_job((struct test_job){
        .servers = 2, .workers = 1, .options = TWO_THREADS, .train = stop_during_pushes});
}

static void meet_all(lb_fleet *fleet, int worker)
{
    (void)worker;
    push_to_all(fleet, 1);
    require_ok(lb_barrier_all(fleet));
    require(all_weights_are(fleet, (float)lb_worker_num(fleet)));
}

TEST(the_barrier_for_all_does_not_wait_for_a_server_that_is_stopping_or_embedded)
{
    run_job(
        (struct test_job){.servers = 2, .workers = 2, .options = TWO_THREADS, .train = meet_all});
    run_job(
        (struct test_job){.servers = 0, .workers = 1, .options = TWO_THREADS, .train = meet_all});
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST_WITH_DIR(no_push_of_any_thread_is_lost),
        TEST_WITH_DIR(tickets_are_done_in_order_and_each_has_its_own_result),
        TEST_WITH_DIR(a_save_during_pushes_has_all_that_came_before_it_and_no_torn_row),
        TEST_WITH_DIR(a_pull_during_a_load_reads_the_old_row_or_the_new),
        TEST_WITH_DIR(a_load_that_fails_on_one_server_fails_for_all_workers_and_changes_nothing),
        TEST_WITH_DIR(servers_save_when_all_have_stopped_and_the_next_job_goes_on_from_there),
        TEST_WITH_DIR(threads_that_push_on_while_another_stops_get_an_error),
        TEST_WITH_DIR(the_barrier_for_all_does_not_wait_for_a_server_that_is_stopping_or_embedded),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
