/* Clients and servers in one process, over loopback. */
#include "testing.h"

#include "base/ports.h"
#include "base/thread.h"
#include "ps/client/client.h"
#include "ps/client/errands.h"
#include "ps/server/server.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define TOKEN "the tables' token"

enum {
    SERVERS = 2,
    DIM = 3,
    KEYS = 50000,
    DENSE_SIZE = 500001,
    PATIENCE = 60000,
};

static struct table_config tables[4];
static struct ps_settings settings;
static const struct table_config *const sums = &tables[0];
static const struct table_config *const clicks = &tables[1];
static const struct table_config *const dense = &tables[2];
static const struct table_config *const unsized = &tables[3];
static struct ps_server *servers[SERVERS];
static struct endpoint endpoints[SERVERS];
static int reservations[SERVERS];
static struct ps_client client;
static struct error error;

struct plan {
    int shards[SERVERS];
    bool encrypted;
    uint64_t memory_limit;
};

/* All tests run with and without it. */
static bool keeps_to_tcp;

static struct server_list all_servers(void)
{
    return (struct server_list){endpoints, SERVERS, TOKEN, .patience = PATIENCE,
                                .keeps_to_tcp = keeps_to_tcp};
}

static void start_server(int index, int shards)
{
    struct ps_server_setup setup = {&settings, all_servers(), index, shards,
                                    port_listen_at("127.0.0.1", &(int){endpoints[index].port})};
    servers[index] = ps_server_new(&setup, &error);
    assert_non_null(servers[index]);
    assert_true(ps_server_open(servers[index], &error));
}

static void describe_tables(void)
{
    struct sparse_rule sum = sparse_rule_defaults(SPARSE_SUM);
    sum.initial_range = 0;
    tables[0] = (struct table_config){0, TABLE_SPARSE, DIM, .rule = sum};
    tables[1] = (struct table_config){7, TABLE_CTR, 1, .rule = sum,
                                      .ctr = {CTR_CLASSIC, sum, .starts_at_zero = true,
                                              .embedx_threshold = 2, .click_coeff = 1,
                                              .show_click_decay_rate = 0.5, .delete_threshold = 1}};
    tables[2] = (struct table_config){2, TABLE_DENSE, DENSE_SIZE,
                                      .dense_rule = dense_rule_defaults(DENSE_ADAM)};
    tables[3] =
        (struct table_config){3, TABLE_DENSE, 0, .dense_rule = dense_rule_defaults(DENSE_SUM)};
}

static void begin(struct plan plan)
{
    describe_tables();
    settings = ps_settings_defaults();
    settings.config = (struct ps_config){tables, COUNT_OF(tables)};
    settings.encryption = plan.encrypted ? ENCRYPT_ALWAYS : ENCRYPT_BETWEEN_HOSTS;
    settings.memory_limit = plan.memory_limit;
    for (int i = 0; i < SERVERS; i++) {
        endpoints[i] = (struct endpoint){"127.0.0.1"};
        reservations[i] = port_reserve_free((struct port_range){0}, 0, &endpoints[i].port);
    }
    for (int i = 0; i < SERVERS; i++)
        start_server(i, plan.shards[i]);
    struct server_list list = all_servers();
    assert_true(ps_client_open(&client, &list, &error));
    assert_int_equal(client.exchange.routes->link.shared.size,
                     keeps_to_tcp || plan.encrypted ? 0 : SHARED_BYTES);
}

static void end(void)
{
    ps_client_close(&client);
    for (int i = 0; i < SERVERS; i++) {
        ps_server_stop(servers[i], 0);
        close(reservations[i]);
    }
}

/* `keys` is NULL for a dense table, here and below. */
static bool give(const struct table_config *table, enum operation operation, const uint64_t *keys,
                 size_t count, const float *values)
{
    return ps_perform(&client, &(struct request){table, operation, keys, count, values}, &error);
}

static bool take(const struct table_config *table, enum operation operation, const uint64_t *keys,
                 size_t count, float *values)
{
    struct request request = {table, operation, keys, count};
    request.received = values;
    return ps_perform(&client, &request, &error);
}

static bool tidy(const struct table_config *table, enum errand_kind kind)
{
    struct server_list list = all_servers();
    return errand_run(&list, (struct errand){kind, .table = table->id}, PATIENCE, &error);
}

static uint64_t rows_in(const struct table_config *table)
{
    struct statistics totals;
    assert_true(ps_statistics(&client, table, &totals, &error));
    return totals.rows;
}

static uint64_t key_number(unsigned number)
{
    return number == 1 ? UINT64_MAX : (uint64_t)number << 32;
}

static void check_against_an_array(struct plan plan)
{
    static uint64_t keys[KEYS];
    static unsigned numbers[KEYS];
    static float values[KEYS][DIM];
    static float expected[KEYS][DIM];
    uint64_t seed = 3;
    memset(expected, 0, sizeof expected);
    begin(plan);
    for (int round = 0; round < 12; round++) {
        size_t count = round < 3 ? (size_t)round : pick(&seed, KEYS);
        for (size_t i = 0; i < count; i++) {
            keys[i] = key_number(numbers[i] = pick(&seed, round % 2 ? KEYS : 40));
            for (int j = 0; j < DIM; j++)
                expected[numbers[i]][j] += values[i][j] = (float)pick(&seed, 9);
        }
        assert_true(give(sums, OPERATION_PUSH, keys, count, *values));
        assert_true(take(sums, OPERATION_PULL, keys, count, *values));
        for (size_t i = 0; i < count; i++)
            assert_memory_equal(values[i], expected[numbers[i]], sizeof *values);
    }
    end();
}

TEST(pushes_and_pulls_agree_with_an_array)
{
    check_against_an_array((struct plan){{1, 1}});
    check_against_an_array((struct plan){{3, 3}, .encrypted = true});
}

TEST(memory_is_shared_only_if_both_ends_will)
{
    struct server_list willing = all_servers();
    struct ps_client other;
    willing.keeps_to_tcp = !keeps_to_tcp;
    begin((struct plan){{1, 1}});
    assert_true(ps_client_open(&other, &willing, &error));
    assert_null(other.exchange.routes->link.shared.start);
    assert_true(ps_statistics(&other, sums, &(struct statistics){0}, &error));
    ps_client_close(&other);
    end();
}

TEST(a_peek_creates_nothing_and_a_bad_batch_changes_nothing)
{
    static const uint64_t keys[] = {1, 2, 3, 4, 5, 6, 7, 7};
    float values[8][DIM] = {0};
    begin((struct plan){{2, 2}});
    assert_true(take(sums, OPERATION_PEEK, keys, 8, *values));
    values[7][2] = NAN;
    assert_false(give(sums, OPERATION_PUSH, keys, 8, *values));
    values[6][2] = values[7][2] = 3e38F;
    assert_false(give(sums, OPERATION_PUSH, keys, 8, *values));
    assert_contains(error.message, "NaN or an infinity");
    struct table_config narrower = *sums;
    narrower.dim--;
    assert_false(take(&narrower, OPERATION_PULL, keys, 8, *values));
    assert_contains(error.message, "give servers and workers the same tables");
    assert_int_equal(rows_in(sums), 0);
    assert_true(take(sums, OPERATION_PULL, keys, 8, *values));
    assert_int_equal(rows_in(sums), 7);
    assert_true(tidy(sums, ERRAND_CLEAR));
    assert_int_equal(rows_in(sums), 0);
    end();
}

TEST(ctr_pushes_are_merged_and_shrunk)
{
    static const uint64_t keys[] = {5, 0, 5, 6};
    float pushed[4][5] = {{9, 1, 1, 0.5F}, {9, 1, 1, 1}, {9, 1, 1, 0.25F}, {9, 1, 1, 1}};
    float pulled[4][4];
    struct statistics totals;
    begin((struct plan){{2, 2}});

    assert_true(give(clicks, OPERATION_PUSH, keys, 4, *pushed));
    assert_true(take(clicks, OPERATION_PULL, keys, 4, *pulled));
    assert_true(pulled[2][0] == 2 && pulled[2][2] == 0.75F && pulled[1][0] == 0);
    assert_true(ps_statistics(&client, clicks, &totals, &error));
    assert_true(totals.rows == 2 && totals.embedx_rows == 1);
    assert_true(tidy(clicks, ERRAND_SHRINK));
    assert_int_equal(rows_in(clicks), 1);
    end();
}

static void check_dense_tables(struct plan plan)
{
    static float values[DENSE_SIZE];
    static float expected[DENSE_SIZE];
    static float moments[2 * DENSE_SIZE];
    struct dense_progress progress = DENSE_START;
    uint64_t seed = 1;
    memset(moments, 0, sizeof moments);
    begin(plan);
    for (int step = 0; step < 3; step++) {
        for (size_t i = 0; i < DENSE_SIZE; i++)
            values[i] = (float)pick(&seed, 100) - 50;
        assert_true(give(dense, step ? OPERATION_DENSE_PUSH : OPERATION_DENSE_SET, NULL, DENSE_SIZE,
                         values));
        if (step == 0) {
            memcpy(expected, values, sizeof values);
            continue;
        }
        dense_rule_advance(&dense->dense_rule, &progress);
        dense_rule_update(&dense->dense_rule, &progress,
                          (struct dense_slice){DENSE_SIZE, expected, moments}, values);
    }
    assert_true(take(dense, OPERATION_DENSE_PULL, NULL, DENSE_SIZE, values));
    assert_memory_equal(values, expected, sizeof values);

    assert_false(take(unsized, OPERATION_DENSE_PULL, NULL, 2, values));
    assert_true(give(unsized, OPERATION_DENSE_SET, NULL, 2, (float[]){1, 2}));
    assert_false(give(unsized, OPERATION_DENSE_SET, NULL, 9, values));
    assert_contains(error.message, "has 2 elements, not 9");
    assert_true(take(unsized, OPERATION_DENSE_PULL, NULL, 2, values));
    assert_true(values[0] == 1 && values[1] == 2);
    end();
}

TEST(a_dense_table_in_pieces_steps_as_a_whole_one_does)
{
    check_dense_tables((struct plan){{2, 2}});
}

TEST(servers_with_different_numbers_of_threads_work_together)
{
    check_against_an_array((struct plan){{3, 1}});
    check_dense_tables((struct plan){{2, 5}});
}

static uint64_t every_key[KEYS];
static float ones[KEYS][DIM];

static void fill_every_key(void)
{
    for (unsigned i = 0; i < KEYS; i++) {
        every_key[i] = i;
        ones[i][0] = 1;
    }
}

static void expect_every_key_at(float count)
{
    static float values[KEYS][DIM];
    assert_true(take(sums, OPERATION_PEEK, every_key, KEYS, *values));
    for (size_t i = 0; i < KEYS; i++)
        assert_true(values[i][0] == count);
}

static void *push_often(void *failed)
{
    struct server_list setup = all_servers();
    struct ps_client own;
    struct error own_error;
    struct request push = {sums, OPERATION_PUSH, every_key, KEYS, *ones};
    bool opened = ps_client_open(&own, &setup, &own_error);
    for (int i = 0; i < 5; i++)
        if (!opened || !ps_perform(&own, &push, &own_error))
            *(atomic_bool *)failed = true;
    if (opened)
        ps_client_close(&own);
    return NULL;
}

TEST(no_push_of_several_clients_is_lost)
{
    pthread_t threads[3];
    atomic_bool failed = false;
    fill_every_key();
    begin((struct plan){{2, 2}});
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        assert_true(thread_create(&threads[i], push_often, &failed));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_false(failed);
    expect_every_key_at(15);
    end();
}

/* Shutting the receiving side loses the answers to pieces that the server goes on to apply. */
TEST(a_push_over_a_connection_that_breaks_is_applied_once)
{
    uint64_t seed = 5;
    fill_every_key();
    begin((struct plan){{1, 1}});
    for (int round = 0; round < 40; round++) {
        shutdown(client.exchange.routes[pick(&seed, SERVERS)].link.fd,
                 round % 4 ? SHUT_RD : SHUT_RDWR);
        assert_true(give(sums, OPERATION_PUSH, every_key, KEYS, *ones));
    }
    expect_every_key_at(40);
    end();
}

TEST(a_client_that_does_not_read_holds_up_no_other)
{
    struct server_list setup = all_servers();
    struct ps_client greedy;
    setup.keeps_to_tcp = true; /* or its answers would hardly fill the socket */
    begin((struct plan){{1, 1}});
    assert_true(ps_client_open(&greedy, &setup, &error));
    struct link *link = &greedy.exchange.routes->link;
    for (uint64_t sequence = 1; link_flush(link) == TRANSFER_DONE; sequence++)
        link_post(link, (struct header){sequence, OPERATION_PEEK, 0, 20000, 0, DIM, 160000});
    assert_int_not_equal(link_flush(link), TRANSFER_BROKEN);
    fill_every_key();
    expect_every_key_at(0);
    ps_client_close(&greedy);
    end();
}

TEST(a_full_table_says_so_and_the_client_goes_on)
{
    fill_every_key();
    begin((struct plan){{1, 1}, .memory_limit = 200000});
    assert_false(give(sums, OPERATION_PUSH, every_key, KEYS, *ones));
    assert_contains(error.message, "table 0 is full");
    assert_true(give(sums, OPERATION_PUSH, every_key, 100, *ones));
    assert_int_equal(rows_in(sums), 100);
    end();
}

TEST(a_push_that_one_shard_refuses_changes_no_row_of_any)
{
    fill_every_key();
    begin((struct plan){{2, 1}, .memory_limit = 400000});
    size_t count = 0;
    while (give(sums, OPERATION_PUSH, every_key + count, 500, *ones))
        count += 500;
    assert_contains(error.message, "table 0 is full");
    assert_int_equal(rows_in(sums), count);
    for (size_t extra = 500; extra < KEYS - count; extra *= 3)
        assert_false(give(sums, OPERATION_PUSH, every_key, count + extra, *ones));
    assert_int_equal(rows_in(sums), count);
    assert_true(give(sums, OPERATION_PUSH, every_key, count, *ones));
    static float values[KEYS][DIM];
    assert_true(take(sums, OPERATION_PEEK, every_key, KEYS, *values));
    for (size_t i = 0; i < KEYS; i++)
        assert_true(values[i][0] == (i < count ? 2.0F : 0.0F));
    end();
}

static void expect_refusal(struct server_list setup, const char *words)
{
    assert_false(ps_client_open(&(struct ps_client){0}, &setup, &error));
    assert_contains(error.message, words);
}

TEST(a_client_names_what_is_wrong_with_a_server_and_finds_it_again)
{
    begin((struct plan){{2, 2}});
    expect_refusal((struct server_list){endpoints, SERVERS, "a guess"}, "it has another token");
    expect_refusal((struct server_list){endpoints + 1, 1, TOKEN}, "it is server 1 of 2");
    ps_server_stop(servers[1], 0);
    expect_refusal((struct server_list){endpoints, SERVERS, TOKEN, .patience = 20},
                   "Connection refused");
    start_server(1, 2);
    assert_int_equal(rows_in(sums), 0);

    ps_server_stop(servers[1], 0);
    start_server(1, 3);
    assert_false(ps_statistics(&client, sums, &(struct statistics){0}, &error));
    assert_contains(error.message, "started again with another number of threads");
    end();
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pushes_and_pulls_agree_with_an_array),
        cmocka_unit_test(memory_is_shared_only_if_both_ends_will),
        cmocka_unit_test(a_peek_creates_nothing_and_a_bad_batch_changes_nothing),
        cmocka_unit_test(ctr_pushes_are_merged_and_shrunk),
        cmocka_unit_test(a_dense_table_in_pieces_steps_as_a_whole_one_does),
        cmocka_unit_test(servers_with_different_numbers_of_threads_work_together),
        cmocka_unit_test(no_push_of_several_clients_is_lost),
        cmocka_unit_test(a_push_over_a_connection_that_breaks_is_applied_once),
        cmocka_unit_test(a_client_that_does_not_read_holds_up_no_other),
        cmocka_unit_test(a_full_table_says_so_and_the_client_goes_on),
        cmocka_unit_test(a_push_that_one_shard_refuses_changes_no_row_of_any),
        cmocka_unit_test(a_client_names_what_is_wrong_with_a_server_and_finds_it_again),
    };
    int failed = cmocka_run_group_tests_name("shared memory", tests, NULL, NULL);
    keeps_to_tcp = true;
    return failed + cmocka_run_group_tests_name("TCP", tests, NULL, NULL);
}
