/* Sync steps on one shard, with requests in orders that only a slow network would give. */
#include "testing.h"

#include "ps/server/shard.h"

#include <float.h>

enum {
    JOB = 7,
    WORKERS = 2,
};

static struct table_config tables[2];
static const struct ps_config config = {.tables = tables, .table_count = COUNT_OF(tables)};
static struct shard shard;
static struct error error;

static void begin(void)
{
    struct sparse_rule sum = sparse_rule_defaults(SPARSE_SUM);
    sum.initial_range = 0;
    for (int i = 0; i < config.table_count; i++)
        tables[i] = (struct table_config){.id = i, .kind = TABLE_SPARSE, .dim = 1, .rule = sum};
    shard_init(&shard, (struct shard_setup){.config = &config, .partition = {0, 1}});
}

static bool serve(struct data_header request, const void *payload, void *response)
{
    return shard_serve(&shard, &(struct row_reservation){0}, &request, payload, response,
                       &(uint32_t){0}, &error);
}

struct push {
    uint32_t job, after_step, worker, table;
    float value;
};

static bool push(struct push push)
{
    struct {
        uint64_t key;
        float value;
    } payload = {.key = 1, .value = push.value};
    return serve((struct data_header){.operation = OPERATION_PUSH,
                                      .table = push.table,
                                      .count = 1,
                                      .size = 1,
                                      .length = sizeof payload.key + sizeof payload.value,
                                      .sync_worker = push.worker + 1,
                                      .job = push.job,
                                      .step = push.after_step,
                                      .ends_call = true},
                 &payload, NULL);
}

static bool apply(uint32_t job, uint32_t step)
{
    return serve(
        (struct data_header){
            .operation = OPERATION_APPLY, .count = WORKERS, .size = step, .job = job},
        NULL, NULL);
}

static float weight_in(uint32_t table)
{
    uint64_t key = 1;
    float weight = -1;
    assert_true(serve(
        (struct data_header){
            .operation = OPERATION_PEEK, .table = table, .count = 1, .size = 1, .length = 8},
        &key, &weight));
    return weight;
}

TEST(an_apply_of_any_earlier_step_or_job_splits_no_step)
{
    uint64_t seed = 1;
    begin();
    for (uint32_t step = 1; step <= 200; step++) {
        for (uint32_t worker = 0; worker < WORKERS; worker++) {
            assert_true(push(
                (struct push){.job = JOB, .after_step = step - 1, .worker = worker, .value = 1}));
            assert_true(apply(JOB, pick(&seed, step)));
            assert_true(apply(JOB - 1, step + pick(&seed, 3)));
            assert_true(weight_in(0) == (float)(step - 1));
        }
        assert_true(apply(JOB, step));
        assert_true(weight_in(0) == (float)step);
    }
    shard_free(&shard);
}

TEST(a_push_of_an_earlier_job_drops_nothing_of_the_next)
{
    begin();
    assert_true(push((struct push){.job = JOB - 1, .value = 100}));
    assert_true(push((struct push){.job = JOB, .value = 4}));
    assert_false(push((struct push){.job = JOB - 1, .value = 100}));
    assert_true(apply(JOB, 1));
    assert_true(weight_in(0) == 4.0F / WORKERS);
    shard_free(&shard);
}

TEST(a_table_whose_step_is_refused_does_not_discard_the_others)
{
    begin();
    for (uint32_t worker = 0; worker < WORKERS; worker++) {
        assert_true(push((struct push){.job = JOB, .worker = worker, .value = FLT_MAX}));
        assert_true(push((struct push){.job = JOB, .worker = worker, .table = 1, .value = 3}));
    }
    for (int worker = 0; worker < WORKERS; worker++) {
        assert_false(apply(JOB, 1));
        assert_contains(error.message, "table 0");
    }
    assert_true(weight_in(0) == 0 && weight_in(1) == 3);
    shard_free(&shard);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_apply_of_any_earlier_step_or_job_splits_no_step),
        cmocka_unit_test(a_push_of_an_earlier_job_drops_nothing_of_the_next),
        cmocka_unit_test(a_table_whose_step_is_refused_does_not_discard_the_others),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
