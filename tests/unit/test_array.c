#include "testing.h"

#include "base/array.h"

struct keyed_item {
    unsigned key;
    int position;
};

static int compare_keys(const void *left, const void *right)
{
    const struct keyed_item *a = left, *b = right;
    return COMPARE(a->key, b->key);
}

TEST(an_array_keeps_its_items_as_it_grows_and_sorts_stably)
{
    uint64_t seed = 1;
    for (int length = 0; length < 140; length++) {
        struct arena arena = {0};
        struct keyed_item *items = NULL;
        int count = 0;
        for (int i = 0; i < length; i++) {
            struct keyed_item *item = ARRAY_ADD(&arena, items, count);
            assert_int_equal(item->position, 0);
            *item = (struct keyed_item){.key = pick(&seed, 5), .position = i};
        }
        assert_int_equal(count, length);
        for (int i = 0; i < count; i++)
            assert_int_equal(items[i].position, i);
        array_sort(items, count, sizeof *items, compare_keys);
        for (int i = 1; i < count; i++) {
            int order = compare_keys(&items[i - 1], &items[i]);
            assert_true(order < 0 || (order == 0 && items[i - 1].position < items[i].position));
        }
        arena_free(&arena);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_array_keeps_its_items_as_it_grows_and_sorts_stably),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
