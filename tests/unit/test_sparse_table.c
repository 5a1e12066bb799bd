#include "testing.h"

#include "ps/table/sparse_table.h"

#include <math.h>
#include <string.h>

static struct table_config table;
static struct sparse_table sparse;
static struct error error;

static void begin_plain(struct table_limit limit)
{
    table = (struct table_config){.dim = 2, .seed = 7, .rule = sparse_rule_defaults(SPARSE_SUM)};
    table.rule.initial_range = 0.5F;
    sparse_table_init(&sparse, &table, limit);
}

static void begin_ctr(enum ctr_layout layout)
{
    struct sparse_rule rule = sparse_rule_defaults(SPARSE_ADAGRAD);
    table = (struct table_config){
        .kind = TABLE_CTR,
        .dim = 2,
        .rule = rule,
        .ctr = {layout, rule, true, true, .embedx_threshold = 2, .nonclk_coeff = 0.25,
                .click_coeff = 1, .base_threshold = 1.5, .delta_threshold = 0.5,
                .delta_keep_days = 1, .show_click_decay_rate = 0.5, .delete_threshold = 0.8,
                .delete_after_unseen_days = 2},
    };
    sparse_table_init(&sparse, &table, (struct table_limit){0});
}

static const float *pull(uint64_t key)
{
    static float values[5];
    assert_true(sparse_table_make_room(&sparse, &key, 1, &error));
    sparse_table_pull(&sparse, &key, 1, values);
    return values;
}

static void push(uint64_t key, const float *gradient)
{
    assert_true(sparse_table_make_room(&sparse, &key, 1, &error));
    sparse_table_push(&sparse, &key, 1, gradient);
}

static struct sparse_row *row_of(uint64_t key)
{
    uint32_t number = hash_table_find(&sparse.rows, key);
    return number == NO_ROW ? NULL : hash_table_row(&sparse.rows, number);
}

TEST(first_values_depend_on_the_seed_and_the_key_alone)
{
    static const uint64_t keys[] = {0, UINT64_MAX, 5, 0, 5};
    float peeked[10];
    float pulled[10];
    begin_plain((struct table_limit){0});
    sparse_table_peek(&sparse, keys, 5, peeked);
    assert_int_equal(sparse.rows.count, 0);
    pull(5);
    assert_true(sparse_table_make_room(&sparse, keys, 5, &error));
    sparse_table_pull(&sparse, keys, 5, pulled);
    assert_int_equal(sparse.rows.count, 3);
    assert_memory_equal(peeked, pulled, sizeof pulled);
    assert_true(pulled[0] != pulled[1] && pulled[0] != pulled[2]);

    double sum = 0;
    double squares = 0;
    table.seed++;
    for (uint64_t key = 10; key < 10010; key++) {
        float value = pull(key)[1];
        assert_true(fabsf(value) <= 0.5F);
        sum += value;
        squares += value * value;
    }
    assert_true(fabs(sum / 10000) < 0.01 && fabs(squares / 10000 - 1.0 / 12) < 0.003);
    sparse_table_clear(&sparse);
    assert_true(pull(0)[0] != pulled[0]);
    sparse_table_clear(&sparse);
}

TEST(a_full_table_refuses_new_rows_and_serves_the_old)
{
    uint64_t keys[200];
    for (uint64_t i = 0; i < COUNT_OF(keys); i++)
        keys[i] = i;
    begin_plain((struct table_limit){.bytes = 3400});
    assert_int_equal(sparse.max_rows, 100);
    for (uint64_t key = 0; key < 99; key++)
        pull(key);
    assert_false(sparse_table_make_room(&sparse, keys, 101, &error));
    assert_non_null(strstr(error.message, "table 0 is full"));
    assert_int_equal(sparse.rows.count, 99);
    assert_true(sparse_table_make_room(&sparse, keys, 100, &error));
    sparse_table_clear(&sparse);
}

TEST(eviction_keeps_the_rows_that_are_used)
{
    uint64_t seed = 1;
    begin_plain((struct table_limit){.bytes = 34000, .evicts = true});
    table.rule.initial_range = 0;
    for (uint64_t step = 0; step < 300; step++) {
        uint64_t keys[200];
        float ones[400];
        for (uint64_t i = 0; i < COUNT_OF(keys); i++) {
            keys[i] = i % 2 ? i : 1000 + pick(&seed, 1U << 30);
            ones[2 * i] = ones[2 * i + 1] = 1;
        }
        assert_true(sparse_table_make_room(&sparse, keys, COUNT_OF(keys), &error));
        sparse_table_push(&sparse, keys, COUNT_OF(keys), ones);
    }
    assert_true(sparse.rows.count == 1000 && sparse.evicted > 29000 &&
                sparse_table_bytes(&sparse) <= 34000);
    for (uint64_t key = 1; key < 200; key += 2)
        assert_true(pull(key)[0] == 300);
    sparse_table_clear(&sparse);
}

TEST(a_batch_larger_than_an_evicting_table_still_reads_rightly)
{
    uint64_t seed = 2;
    uint64_t keys[300];
    float pulled[600];
    float expected[600];
    begin_plain((struct table_limit){.bytes = 34 * 5, .evicts = true});
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        keys[i] = pick(&seed, 12);
    sparse_table_peek(&sparse, keys, COUNT_OF(keys), expected);
    assert_true(sparse_table_make_room(&sparse, keys, COUNT_OF(keys), &error));
    sparse_table_pull(&sparse, keys, COUNT_OF(keys), pulled);
    assert_memory_equal(pulled, expected, sizeof pulled);
    sparse_table_clear(&sparse);
}

TEST(a_ctr_key_is_made_by_a_push_and_earns_its_embedx)
{
    static const float zeros[5];
    begin_ctr(CTR_CLASSIC);
    assert_memory_equal(pull(9), zeros, sizeof zeros);
    push(0, (float[]){3, 1, 1, 1, 1, 1});
    assert_int_equal(sparse.rows.count, 0);

    push(9, (float[]){3, 2, 1, 1, 50, 50});
    assert_memory_equal(pull(9), ((float[]){2, 1, -0.025F, 0, 0}), sizeof zeros);
    push(9, (float[]){3, 1, 1, 0, 50, 50}); /* which is discarded, since it was for zeros */
    float first = pull(9)[3];
    assert_true(first != 0 && fabsf(first) <= 0.0001F && sparse.ctr.count == 1);
    push(9, (float[]){3, 0, 0, 0, 2, 0}); /* a show of 0 counts as 1 */
    assert_true(fabsf(pull(9)[3] - (first - 0.1F)) < 1e-6F);
    sparse_table_clear(&sparse);
}

TEST(shows_count_on_beyond_a_floats_precision)
{
    begin_ctr(CTR_FEATURE_VALUE);
    push(1, (float[]){1 << 24, 0, 0, 0, 0});
    for (int i = 0; i < 10; i++)
        push(1, (float[]){1, 0, 0, 0, 0});
    assert_true(pull(1)[0] == (1 << 24) + 10);
    sparse_table_clear(&sparse);
}

TEST(a_shrink_decays_each_row_once_and_frees_the_embedx_of_those_it_deletes)
{
    begin_ctr(CTR_FEATURE_VALUE);
    for (uint64_t key = 1; key <= 3000; key++)
        push(key, (float[]){key % 3 ? 8.0F : 4.0F, 0, 0, 0, 0});
    for (uint64_t key = 1; key <= 3000; key += 3)
        ctr_counters(row_of(key))->unseen_days = 3;
    float kept = pull(2)[3];
    for (uint32_t next = 0; sparse_table_shrink(&sparse, &next, 100);)
        continue;
    assert_true(sparse.rows.count == 1000 && sparse.ctr.count == 1000);
    for (uint64_t key = 1; key <= 3000; key++)
        assert_true(pull(key)[0] == (key % 3 == 2 ? 4 : 0));
    for (uint64_t key = 5000; key < 6000; key++)
        push(key, (float[]){8, 0, 0, 0, 0});
    assert_true(sparse.ctr.used == 2000 && pull(2)[3] == kept);
    sparse_table_clear(&sparse);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(first_values_depend_on_the_seed_and_the_key_alone),
        cmocka_unit_test(a_full_table_refuses_new_rows_and_serves_the_old),
        cmocka_unit_test(eviction_keeps_the_rows_that_are_used),
        cmocka_unit_test(a_batch_larger_than_an_evicting_table_still_reads_rightly),
        cmocka_unit_test(a_ctr_key_is_made_by_a_push_and_earns_its_embedx),
        cmocka_unit_test(shows_count_on_beyond_a_floats_precision),
        cmocka_unit_test(a_shrink_decays_each_row_once_and_frees_the_embedx_of_those_it_deletes),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
