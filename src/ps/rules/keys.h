/* Hash partitioning of keys, and the deterministic random numbers that a new row starts from.
 * Checkpoints depend on the first and a job's results on the second, so neither may change. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* SplitMix64's finaliser. It is a bijection, and keys with a common stride share no pattern. */
static inline uint64_t key_hash(uint64_t key)
{
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9U;
    key = (key ^ key >> 27) * 0x94d049bb133111ebU;
    return key ^ key >> 31;
}

/* Maps 32 bits evenly to 0 to `count` - 1, by multiply and shift. */
static inline uint32_t scale_to_range(uint32_t bits, uint32_t count)
{
    return (uint32_t)((uint64_t)bits * count >> 32);
}

/* One of `total` equal ranges of the low half of the keys' hashes, or of a dense table's elements.
 * Shard j of the E on server i of S has partition i * E + j of S * E, so servers with different
 * numbers of shards still cover everything once. The hash table uses the high half. */
struct partition {
    size_t index, total;
};

static inline size_t key_partition(uint64_t key, size_t total)
{
    return scale_to_range((uint32_t)key_hash(key), (uint32_t)total);
}

static inline bool partition_has_key(struct partition partition, uint64_t key)
{
    return key_partition(key, partition.total) == partition.index;
}

static inline bool partitions_overlap(struct partition a, struct partition b)
{
    return a.index * b.total < (b.index + 1) * a.total &&
           b.index * a.total < (a.index + 1) * b.total;
}

struct index_span {
    size_t first, count;
};

static inline struct index_span partition_span(struct partition partition, size_t size)
{
    size_t first = size * partition.index / partition.total;
    return (struct index_span){.first = first,
                               .count = size * (partition.index + 1) / partition.total - first};
}

/* Numbers the shards of all servers consecutively, to route a key to one. */
struct shard_map {
    uint32_t servers;
    const uint32_t *first_shard; /* by server, and then the total */
};

static inline uint32_t shard_map_lookup(struct shard_map map, uint64_t hash)
{
    uint64_t scaled = (uint64_t)(uint32_t)hash * map.servers;
    const uint32_t *first = map.first_shard + (scaled >> 32);
    return first[0] + scale_to_range((uint32_t)scaled, first[1] - first[0]);
}

#define GOLDEN_RATIO 0x9e3779b97f4a7c15U

/* Seeds the counter-based generator of a key's initial weights. */
static inline uint64_t key_random_state(uint64_t seed, uint64_t key)
{
    return key_hash(key ^ key_hash(seed + GOLDEN_RATIO));
}

/* Uniform in [-1, 1). */
static inline float key_random_float(uint64_t state, uint32_t column)
{
    int32_t bits = (int32_t)(key_hash(state + (column + 1) * GOLDEN_RATIO) >> 40);
    return (float)bits / 0x1p23F - 1;
}
