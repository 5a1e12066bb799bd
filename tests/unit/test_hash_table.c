#include "testing.h"

#include "ps/table/batch_lookup.h"

#include <stdlib.h>

static void add(struct hash_table *rows, uint64_t key)
{
    assert_true(hash_table_reserve(rows, 1));
    hash_table_row(rows, hash_table_add(rows, key))->values[0] = (float)(key % 1000);
}

static void expect(const struct hash_table *rows, uint64_t key, bool present)
{
    uint32_t number = hash_table_find(rows, key);
    struct batch_lookup lookup;
    assert_true(batch_lookup_block(
        &lookup, &(struct batch_lookup_request){.rows = rows, .keys = &key, .count = 1}, 0));
    const struct sparse_row *guess = batch_lookup_row(&lookup, 0, key, rows->row_size);
    assert_true(!guess || guess == hash_table_row(rows, number));
    assert_int_equal(number != NO_ROW, present);
    if (present)
        assert_true(hash_table_row(rows, number)->key == key &&
                    hash_table_row(rows, number)->values[0] == (float)(key % 1000));
}

/* The table grows all the while, so that many of the changes meet an index that is half built. */
static void run_changes(uint64_t seed)
{
    enum {
        KEYS = 20000
    };
    bool *present = calloc(KEYS, sizeof *present);
    uint64_t stride = (uint64_t)1 << pick(&seed, 48);
    struct hash_table rows;
    hash_table_init(&rows, 1 + pick(&seed, 5));
    for (int step = 0; step < 2 * KEYS; step++) {
        unsigned i = pick(&seed, KEYS);
        unsigned other = pick(&seed, KEYS);
        expect(&rows, i * stride, present[i]);
        if (!present[i]) {
            add(&rows, i * stride);
            present[i] = true;
        } else if (pick(&seed, 2)) {
            hash_table_remove(&rows, hash_table_find(&rows, i * stride));
            present[i] = false;
        } else if (!present[other]) {
            uint32_t number = hash_table_find(&rows, i * stride);
            hash_table_rekey(&rows, number, other * stride);
            hash_table_row(&rows, number)->values[0] = (float)(other * stride % 1000);
            present[i] = false;
            present[other] = true;
        }
    }
    hash_table_trim(&rows);
    uint32_t count = 0;
    for (unsigned i = 0; i < KEYS; count += present[i++])
        expect(&rows, i * stride, present[i]);
    assert_int_equal(rows.count, count);
    hash_table_free(&rows);
    free(present);
}

TEST(any_changes_leave_just_the_keys_that_a_plain_set_has)
{
    for (uint64_t seed = 0; seed < 20; seed++)
        run_changes(seed);
}

TEST(growth_is_spread_over_the_rows_and_stays_within_90_bytes_for_each)
{
    struct hash_table rows;
    int indexes = 0;
    hash_table_init(&rows, 17);
    for (uint64_t key = 0; key < 1000000; key++) {
        uint32_t size = rows.index.size;
        assert_true(hash_table_reserve(&rows, 1));
        assert_true(key < 1000 || rows.index.size == size);
        uint32_t indexed = rows.rehashed;
        hash_table_add(&rows, key);
        assert_true((rows.index.size == size ? rows.rehashed : rows.count) - indexed <=
                    REHASH_BATCH);
        indexes += rows.index.size != size;
        if (key > 100000 && !rows.next_index.size)
            assert_true(hash_table_bytes(&rows) <= 90 * (size_t)rows.count);
    }
    assert_true(indexes > 10);
    expect(&rows, UINT64_MAX, false);
    hash_table_free(&rows);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_changes_leave_just_the_keys_that_a_plain_set_has),
        cmocka_unit_test(growth_is_spread_over_the_rows_and_stays_within_90_bytes_for_each),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
