/* What follows from a key: where its row is kept, and its first values. Checkpoints do not depend
 * on the first, but a job's results depend on the second. */
#pragma once

#include <stdint.h>

/* One to one, so no two keys share a hash, and keys with a common stride share no pattern. */
static inline uint64_t key_hash(uint64_t key)
{
    key = (key ^ key >> 30) * 0xbf58476d1ce4e5b9U;
    key = (key ^ key >> 27) * 0x94d049bb133111ebU;
    return key ^ key >> 31;
}

/* Spreads 32 bits evenly over 0 to `count` - 1, with no division. */
static inline uint32_t spread(uint32_t bits, uint32_t count)
{
    return (uint32_t)((uint64_t)bits * count >> 32);
}

/* The key's place among `count` shards. The shards of a job are numbered over all of its servers.
 * A shard's index goes by the hash's other half, and by the low bits of this one. */
static inline uint32_t key_shard(uint64_t hash, uint32_t count)
{
    return spread((uint32_t)hash, count);
}

#define GOLDEN_RATIO 0x9e3779b97f4a7c15U

/* Where a key's run of chance begins. */
static inline uint64_t key_source(uint64_t seed, uint64_t key)
{
    return key_hash(key ^ key_hash(seed + GOLDEN_RATIO));
}

/* Uniform in [-1, 1). */
static inline float key_noise(uint64_t source, uint32_t column)
{
    int32_t bits = (int32_t)(key_hash(source + (column + 1) * GOLDEN_RATIO) >> 40);
    return (float)bits / 0x1p23F - 1;
}
