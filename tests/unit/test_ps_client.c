/* Clients and servers in one process, over loopback. */
#include "testing.h"

#include "base/ports.h"
#include "base/thread.h"
#include "ps/client/admin_client.h"
#include "ps/client/client.h"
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
    TIMEOUT_MS = 60000,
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
static bool is_tcp_only;

static struct server_list all_servers(void)
{
    return (struct server_list){.endpoints = endpoints,
                                .count = SERVERS,
                                .token = TOKEN,
                                .timeout = TIMEOUT_MS,
                                .is_tcp_only = is_tcp_only};
}

static void start_server(int index, int shards)
{
    struct ps_server_setup setup = {.settings = &settings,
                                    .servers = all_servers(),
                                    .index = index,
                                    .shards = shards,
                                    .listener =
                                        port_listen_at("127.0.0.1", &(int){endpoints[index].port})};
    servers[index] = ps_server_new(&setup, &error);
    assert_non_null(servers[index]);
    assert_true(ps_server_open(servers[index], &error));
}

static void describe_tables(void)
{
    struct sparse_rule sum = sparse_rule_defaults(SPARSE_SUM);
    sum.initial_range = 0;
    tables[0] = (struct table_config){.id = 0, .kind = TABLE_SPARSE, .dim = DIM, .rule = sum};
    tables[1] = (struct table_config){.id = 7,
                                      .kind = TABLE_CTR,
                                      .dim = 1,
                                      .rule = sum,
                                      .ctr = {CTR_CLASSIC, sum, .starts_at_zero = true,
                                              .embedx_threshold = 2, .click_coeff = 1,
                                              .show_click_decay_rate = 0.5, .delete_threshold = 1}};
    tables[2] = (struct table_config){.id = 2,
                                      .kind = TABLE_DENSE,
                                      .dim = DENSE_SIZE,
                                      .dense_rule = dense_rule_defaults(DENSE_ADAM)};
    tables[3] = (struct table_config){
        .id = 3, .kind = TABLE_DENSE, .dim = 0, .dense_rule = dense_rule_defaults(DENSE_SUM)};
}

static void begin(struct plan plan)
{
    describe_tables();
    settings = ps_settings_defaults();
    settings.config = (struct ps_config){.tables = tables, .table_count = COUNT_OF(tables)};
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
    assert_int_equal(client.pipeline.routes->conn.shared.size,
                     is_tcp_only || plan.encrypted ? 0 : SHM_BYTES);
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
static bool write_to(const struct table_config *table, enum data_operation operation,
                     const uint64_t *keys, size_t count, const float *values)
{
    return ps_client_execute(
        &client,
        &(struct table_request){
            .table = table, .operation = operation, .keys = keys, .count = count, .sent = values},
        &error);
}

static bool read_from(const struct table_config *table, enum data_operation operation,
                      const uint64_t *keys, size_t count, float *values)
{
    struct table_request request = {
        .table = table, .operation = operation, .keys = keys, .count = count};
    request.received = values;
    return ps_client_execute(&client, &request, &error);
}

static bool run_admin(const struct table_config *table, enum admin_kind kind)
{
    struct server_list list = all_servers();
    return admin_run(&list, (struct admin_request){.kind = kind, .table = table->id}, TIMEOUT_MS,
                     &error);
}

static uint64_t rows_in(const struct table_config *table)
{
    struct table_stats totals;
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
        assert_true(write_to(sums, OPERATION_PUSH, keys, count, *values));
        assert_true(read_from(sums, OPERATION_PULL, keys, count, *values));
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
    willing.is_tcp_only = !is_tcp_only;
    begin((struct plan){{1, 1}});
    assert_true(ps_client_open(&other, &willing, &error));
    assert_null(other.pipeline.routes->conn.shared.start);
    assert_true(ps_statistics(&other, sums, &(struct table_stats){0}, &error));
    ps_client_close(&other);
    end();
}

TEST(a_peek_creates_nothing_and_a_bad_batch_changes_nothing)
{
    static const uint64_t keys[] = {1, 2, 3, 4, 5, 6, 7, 7};
    float values[8][DIM] = {0};
    begin((struct plan){{2, 2}});
    assert_true(read_from(sums, OPERATION_PEEK, keys, 8, *values));
    values[7][2] = NAN;
    assert_false(write_to(sums, OPERATION_PUSH, keys, 8, *values));
    values[6][2] = values[7][2] = 3e38F;
    assert_false(write_to(sums, OPERATION_PUSH, keys, 8, *values));
    assert_contains(error.message, "NaN or an infinity");
    struct table_config narrower = *sums;
    narrower.dim--;
    assert_false(read_from(&narrower, OPERATION_PULL, keys, 8, *values));
    assert_contains(error.message, "give servers and workers the same tables");
    assert_int_equal(rows_in(sums), 0);
    assert_true(read_from(sums, OPERATION_PULL, keys, 8, *values));
    assert_int_equal(rows_in(sums), 7);
    assert_true(run_admin(sums, ADMIN_CLEAR));
    assert_int_equal(rows_in(sums), 0);
    end();
}

TEST(ctr_pushes_are_merged_and_shrunk)
{
    static const uint64_t keys[] = {5, 0, 5, 6};
    float pushed[4][5] = {{9, 1, 1, 0.5F}, {9, 1, 1, 1}, {9, 1, 1, 0.25F}, {9, 1, 1, 1}};
    float pulled[4][4];
    struct table_stats totals;
    begin((struct plan){{2, 2}});

    assert_true(write_to(clicks, OPERATION_PUSH, keys, 4, *pushed));
    assert_true(read_from(clicks, OPERATION_PULL, keys, 4, *pulled));
    assert_true(pulled[2][0] == 2 && pulled[2][2] == 0.75F && pulled[1][0] == 0);
    assert_true(ps_statistics(&client, clicks, &totals, &error));
    assert_true(totals.rows == 2 && totals.embedx_rows == 1);
    assert_true(run_admin(clicks, ADMIN_SHRINK));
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
        assert_true(write_to(dense, step ? OPERATION_DENSE_PUSH : OPERATION_DENSE_SET, NULL,
                             DENSE_SIZE, values));
        if (step == 0) {
            memcpy(expected, values, sizeof values);
            continue;
        }
        dense_rule_advance(&dense->dense_rule, &progress);
        dense_rule_update(
            &dense->dense_rule, &progress,
            (struct dense_slice){.count = DENSE_SIZE, .weights = expected, .state = moments},
            values);
    }
    assert_true(read_from(dense, OPERATION_DENSE_PULL, NULL, DENSE_SIZE, values));
    assert_memory_equal(values, expected, sizeof values);

    assert_false(read_from(unsized, OPERATION_DENSE_PULL, NULL, 2, values));
    assert_true(write_to(unsized, OPERATION_DENSE_SET, NULL, 2, (float[]){1, 2}));
    assert_false(write_to(unsized, OPERATION_DENSE_SET, NULL, 9, values));
    assert_contains(error.message, "has 2 elements, not 9");
    assert_true(read_from(unsized, OPERATION_DENSE_PULL, NULL, 2, values));
    assert_true(values[0] == 1 && values[1] == 2);
    end();
}

TEST(a_dense_table_in_chunks_steps_as_a_whole_one_does)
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
    assert_true(read_from(sums, OPERATION_PEEK, every_key, KEYS, *values));
    for (size_t i = 0; i < KEYS; i++)
        assert_true(values[i][0] == count);
}

static void *push_often(void *failed)
{
    struct server_list setup = all_servers();
    struct ps_client own;
    struct error own_error;
    struct table_request push = {.table = sums,
                                 .operation = OPERATION_PUSH,
                                 .keys = every_key,
                                 .count = KEYS,
                                 .sent = *ones};
    bool opened = ps_client_open(&own, &setup, &own_error);
    for (int i = 0; i < 5; i++)
        if (!opened || !ps_client_execute(&own, &push, &own_error))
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

/* Shutting the receiving side loses the responses to chunks that the server goes on to apply. */
TEST(a_push_over_a_connection_that_breaks_is_applied_once)
{
    uint64_t seed = 5;
    fill_every_key();
    begin((struct plan){{1, 1}});
    for (int round = 0; round < 40; round++) {
        shutdown(client.pipeline.routes[pick(&seed, SERVERS)].conn.fd,
                 round % 4 ? SHUT_RD : SHUT_RDWR);
        assert_true(write_to(sums, OPERATION_PUSH, every_key, KEYS, *ones));
    }
    expect_every_key_at(40);
    end();
}

TEST(a_client_that_does_not_read_holds_up_no_other)
{
    struct server_list setup = all_servers();
    struct ps_client greedy;
    setup.is_tcp_only = true; /* or its answers would hardly fill the socket */
    begin((struct plan){{1, 1}});
    assert_true(ps_client_open(&greedy, &setup, &error));
    struct data_conn *conn = &greedy.pipeline.routes->conn;
    for (uint64_t sequence = 1; data_conn_flush(conn) == TRANSFER_DONE; sequence++)
        data_conn_queue(conn, (struct data_header){.sequence = sequence,
                                                   .operation = OPERATION_PEEK,
                                                   .table = 0,
                                                   .count = 20000,
                                                   .offset = 0,
                                                   .size = DIM,
                                                   .length = 160000});
    assert_int_not_equal(data_conn_flush(conn), TRANSFER_BROKEN);
    fill_every_key();
    expect_every_key_at(0);
    ps_client_close(&greedy);
    end();
}

TEST(a_full_table_says_so_and_the_client_goes_on)
{
    fill_every_key();
    begin((struct plan){{1, 1}, .memory_limit = 200000});
    assert_false(write_to(sums, OPERATION_PUSH, every_key, KEYS, *ones));
    assert_int_equal(error.kind, ERROR_TABLE_FULL);
    assert_contains(error.message, "table 0");
    assert_true(write_to(sums, OPERATION_PUSH, every_key, 100, *ones));
    assert_int_equal(rows_in(sums), 100);
    end();
}

TEST(a_push_that_one_shard_refuses_changes_no_row_of_any)
{
    fill_every_key();
    begin((struct plan){{2, 1}, .memory_limit = 400000});
    size_t count = 0;
    while (write_to(sums, OPERATION_PUSH, every_key + count, 500, *ones))
        count += 500;
    assert_int_equal(error.kind, ERROR_TABLE_FULL);
    assert_contains(error.message, "table 0");
    assert_int_equal(rows_in(sums), count);
    for (size_t extra = 500; extra < KEYS - count; extra *= 3)
        assert_false(write_to(sums, OPERATION_PUSH, every_key, count + extra, *ones));
    assert_int_equal(rows_in(sums), count);
    assert_true(write_to(sums, OPERATION_PUSH, every_key, count, *ones));
    static float values[KEYS][DIM];
    assert_true(read_from(sums, OPERATION_PEEK, every_key, KEYS, *values));
    for (size_t i = 0; i < KEYS; i++)
        assert_true(values[i][0] == (i < count ? 2.0F : 0.0F));
    end();
}

static void expect_refusal(struct server_list setup, const char *text)
{
    assert_false(ps_client_open(&(struct ps_client){0}, &setup, &error));
    assert_contains(error.message, text);
}

TEST(a_client_names_what_is_wrong_with_a_server_and_finds_it_again)
{
    begin((struct plan){{2, 2}});
    expect_refusal(
        (struct server_list){.endpoints = endpoints, .count = SERVERS, .token = "a guess"},
        "it has another token");
    expect_refusal((struct server_list){.endpoints = endpoints + 1, .count = 1, .token = TOKEN},
                   "it is server 1 of 2");
    ps_server_stop(servers[1], 0);
    assert_int_equal(error.kind, ERROR_INVALID);
    expect_refusal(
        (struct server_list){
            .endpoints = endpoints, .count = SERVERS, .token = TOKEN, .timeout = 20},
        "Connection refused");
    assert_int_equal(error.kind, ERROR_UNAVAILABLE);
    start_server(1, 2);
    assert_int_equal(rows_in(sums), 0);

    ps_server_stop(servers[1], 0);
    start_server(1, 3);
    assert_false(ps_statistics(&client, sums, &(struct table_stats){0}, &error));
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
        cmocka_unit_test(a_dense_table_in_chunks_steps_as_a_whole_one_does),
        cmocka_unit_test(servers_with_different_numbers_of_threads_work_together),
        cmocka_unit_test(no_push_of_several_clients_is_lost),
        cmocka_unit_test(a_push_over_a_connection_that_breaks_is_applied_once),
        cmocka_unit_test(a_client_that_does_not_read_holds_up_no_other),
        cmocka_unit_test(a_full_table_says_so_and_the_client_goes_on),
        cmocka_unit_test(a_push_that_one_shard_refuses_changes_no_row_of_any),
        cmocka_unit_test(a_client_names_what_is_wrong_with_a_server_and_finds_it_again),
    };
    int failed = cmocka_run_group_tests_name("shared memory", tests, NULL, NULL);
    is_tcp_only = true;
    return failed + cmocka_run_group_tests_name("TCP", tests, NULL, NULL);
}
