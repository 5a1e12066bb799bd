/* Where keys and elements are kept. Clients go by shard_map_lookup(), and checkpoints by
 * partitions. */
#include "testing.h"

#include "ps/rules/keys.h"

enum {
    SERVERS = 7,
    THREADS = 9,
};

static uint32_t first_shard[SERVERS + 1];
static struct partition partitions[SERVERS * THREADS];

static struct shard_map pick_map(uint64_t *seed)
{
    uint32_t servers = 1 + pick(seed, SERVERS);
    for (uint32_t i = 0; i < servers; i++) {
        uint32_t threads = 1 + pick(seed, THREADS);
        first_shard[i + 1] = first_shard[i] + threads;
        for (uint32_t j = 0; j < threads; j++)
            partitions[first_shard[i] + j] = (struct partition){i * threads + j, servers * threads};
    }
    return (struct shard_map){.servers = servers, .first_shard = first_shard};
}

TEST(keys_with_any_stride_spread_evenly_over_shards)
{
    static const uint64_t strides[] = {
        1, 2, 6, 1000, 1950, 1U << 16, (uint64_t)1 << 32, (uint64_t)1 << 47};
    struct shard_map map = {.servers = 2, .first_shard = (uint32_t[]){0, 3, 6}};
    for (size_t i = 0; i < sizeof strides / sizeof *strides; i++) {
        int counts[6] = {0};
        for (uint64_t key = 0; key < 60000; key++)
            counts[shard_map_lookup(map, key_hash(key * strides[i]))]++;
        for (int shard = 0; shard < 6; shard++)
            assert_in_range(counts[shard], 9500, 10500);
    }
}

TEST(a_key_is_in_the_partition_of_its_shard_and_in_no_other)
{
    for (uint64_t round = 0, seed = 1; round < 200; round++) {
        struct shard_map map = pick_map(&seed);
        for (uint64_t key = round * 200; key < (round + 1) * 200; key++)
            for (uint32_t shard = 0; shard < first_shard[map.servers]; shard++)
                assert_int_equal(partition_has_key(partitions[shard], key),
                                 shard_map_lookup(map, key_hash(key)) == shard);
    }
}

/* Keys that are picked by chance would never meet a mistake in the rounding. */
TEST(partitions_and_shards_have_the_same_borders)
{
    for (uint64_t round = 0, seed = 2; round < 200; round++) {
        struct shard_map map = pick_map(&seed);
        for (uint32_t shard = 0; shard < first_shard[map.servers]; shard++) {
            struct partition partition = partitions[shard];
            uint32_t total = (uint32_t)partition.total;
            uint32_t first = (uint32_t)((((uint64_t)partition.index << 32) + total - 1) / total);
            assert_int_equal(scale_to_range(first, total), partition.index);
            assert_int_equal(shard_map_lookup(map, first), shard);
            assert_int_equal(shard_map_lookup(map, first - 1),
                             (shard ? shard : first_shard[map.servers]) - 1);
        }
    }
}

TEST(spans_cover_every_element_once)
{
    for (uint64_t round = 0, seed = 3; round < 2000; round++) {
        struct shard_map map = pick_map(&seed);
        size_t size = round % 3 ? pick(&seed, 100) : INT32_MAX - pick(&seed, 100);
        size_t next = 0;
        for (uint32_t shard = 0; shard < first_shard[map.servers]; shard++) {
            assert_int_equal(partition_span(partitions[shard], size).first, next);
            next += partition_span(partitions[shard], size).count;
        }
        assert_int_equal(next, size);
    }
}

TEST(partitions_overlap_just_when_they_have_something_in_common)
{
    const size_t size = 2520; /* which every number up to 10 divides */
    for (uint64_t round = 0, seed = 4; round < 20000; round++) {
        struct partition a = {.total = 1 + pick(&seed, 10)};
        struct partition b = {.total = 1 + pick(&seed, 10)};
        a.index = pick(&seed, (unsigned)a.total);
        b.index = pick(&seed, (unsigned)b.total);
        struct index_span x = partition_span(a, size);
        struct index_span y = partition_span(b, size);
        assert_int_equal(partitions_overlap(a, b),
                         x.first < y.first + y.count && y.first < x.first + x.count);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(keys_with_any_stride_spread_evenly_over_shards),
        cmocka_unit_test(a_key_is_in_the_partition_of_its_shard_and_in_no_other),
        cmocka_unit_test(partitions_and_shards_have_the_same_borders),
        cmocka_unit_test(spans_cover_every_element_once),
        cmocka_unit_test(partitions_overlap_just_when_they_have_something_in_common),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
