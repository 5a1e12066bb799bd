/* Sorting a batch, and finding its rows again after a pull. */
#include "testing.h"

#include "ps/table/key_batch.h"
#include "ps/table/sparse_table.h"

#include <stdlib.h>

enum {
    MAX_KEYS = 3000
};

static uint64_t keys[MAX_KEYS];

static uint32_t next_index_of(size_t index, size_t count)
{
    for (size_t later = index + 1; later < count; later++)
        if (keys[later] == keys[index])
            return (uint32_t)later;
    return NO_REPEAT;
}

static void expect_sorted(const struct key_batch *batch, size_t count, struct shard_map layout)
{
    size_t reached = 0;
    for (uint32_t shard = 0; shard < layout.first_shard[layout.servers]; shard++) {
        for (uint32_t i = batch->starts[shard]; i < batch->starts[shard + 1]; i++) {
            assert_int_equal(shard_map_lookup(layout, key_hash(keys[batch->firsts[i]])), shard);
            assert_true(i == batch->starts[shard] || batch->firsts[i - 1] < batch->firsts[i]);
            for (uint32_t at = batch->firsts[i]; at != NO_REPEAT;
                 at = batch->repeats[at], reached++)
                assert_int_equal(batch->repeats[at], next_index_of(at, count));
        }
    }
    assert_int_equal(reached, count);
}

TEST(every_key_is_in_its_shard_once_with_its_repeats_in_order)
{
    static const uint32_t few[] = {0, 1, 3};
    static const uint32_t many[] = {0, 7, 20};
    uint64_t seed = 1;
    for (int kind = 0; kind < 2; kind++) {
        struct shard_map layout = {.servers = 2, .first_shard = kind ? many : few};
        struct key_batch batch = {0};
        for (unsigned round = 0; round < 40; round++) {
            size_t count = round < 20 ? round : pick(&seed, MAX_KEYS);
            for (size_t i = 0; i < count; i++)
                keys[i] = (uint64_t)pick(&seed, 1U << round % 20) << 40;
            for (int again = 0; again < 3; again++) {
                assert_true(key_batch_sort(&batch, keys, count, layout));
                expect_sorted(&batch, count, layout);
                keys[count / 2] += (unsigned)again; /* so the third is not the batch that it has */
            }
        }
        key_batch_free(&batch);
    }
}

TEST(a_push_finds_its_rows_though_they_have_moved_since_the_pull)
{
    static float values[MAX_KEYS];
    struct table_config table = {.dim = 1, .rule = sparse_rule_defaults(SPARSE_SUM)};
    struct sparse_table sparse;
    struct error error;
    table.rule.initial_range = 0;
    sparse_table_init(&sparse, &table, (struct table_limit){0});
    sparse.cache = xcalloc(1, sizeof *sparse.cache);
    for (size_t i = 0; i < MAX_KEYS; i++)
        keys[i] = i;
    for (int pulls = 0; pulls < 2; pulls++) {
        assert_true(sparse_table_make_room(&sparse, keys, MAX_KEYS, &error));
        sparse_table_pull(&sparse, keys, MAX_KEYS, values);
    }
    for (int pushes = 1; pushes <= 2; pushes++) {
        for (uint32_t i = 0; i < 500; i++)
            hash_table_remove(&sparse.rows, hash_table_find(&sparse.rows, 2 * i));
        for (size_t i = 0; i < MAX_KEYS; i++)
            values[i] = (float)i;
        assert_true(sparse_table_make_room(&sparse, keys, MAX_KEYS, &error));
        sparse_table_push(&sparse, keys, MAX_KEYS, values);
        sparse_table_peek(&sparse, keys, MAX_KEYS, values);
        for (size_t i = 0; i < MAX_KEYS; i++)
            assert_true(values[i] == (float)i * (float)(i < 1000 && i % 2 == 0 ? 1 : pushes));
        assert_int_equal(sparse.rows.count, MAX_KEYS);
    }
    free(sparse.cache);
    sparse_table_clear(&sparse);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_key_is_in_its_shard_once_with_its_repeats_in_order),
        cmocka_unit_test(a_push_finds_its_rows_though_they_have_moved_since_the_pull),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
