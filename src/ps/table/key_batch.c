#include "ps/table/key_batch.h"

#include <string.h>

#define REPEATED UINT32_MAX

enum {
    /* So one unique key in 32 is a false positive. */
    FILTER_BITS_PER_KEY = 32,
    /* Up to this many, one pass for each shard is faster than counters in memory. */
    FEW_SHARDS = 6,
    /* A shard's rows are scattered in the caller's array, too unevenly for the hardware
     * prefetcher. */
    PREFETCH_ROWS = 24,
};

/* The servers wait while a batch is sorted, so the loops over all keys have no branch to
 * mispredict. */
struct key_sort {
    struct key_batch *batch;
    const uint64_t *keys;
    size_t count;
    uint32_t *shard_of; /* each key's shard, or REPEATED after its first occurrence */
    uint32_t *hashes;   /* the high half of its hash */
    uint32_t *scratch;  /* for the filter, and then the hash table */
    size_t scratch_size;
};

static size_t round_up_to_power_of_two(size_t min, size_t max)
{
    size_t power = 16;
    while (power < min && power < max)
        power *= 2;
    return power;
}

static void hash_keys(const struct key_sort *sort, struct shard_map map)
{
    for (size_t i = 0; i < sort->count; i++) {
        uint64_t hash = key_hash(sort->keys[i]);
        sort->shard_of[i] = shard_map_lookup(map, hash);
        sort->hashes[i] = (uint32_t)(hash >> 32);
    }
}

/* Lists the keys that hit the same bit of the filter as another. No other key is repeated. */
static size_t find_candidates(const struct key_sort *sort, uint32_t *candidates)
{
    size_t words =
        round_up_to_power_of_two(sort->count * FILTER_BITS_PER_KEY / 32, sort->scratch_size / 2);
    uint32_t *filter =
        memset(sort->scratch, 0, 2 * words * sizeof *filter); /* pairs: seen, seen twice */
    const uint32_t *hashes = sort->hashes;
    size_t count = sort->count;
    for (size_t i = 0; i < count; i++) {
        uint32_t *word = &filter[2 * (hashes[i] / 32 & (words - 1))];
        uint32_t bit = 1U << hashes[i] % 32;
        word[1] |= word[0] & bit;
        word[0] |= bit;
    }
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        candidates[found] = (uint32_t)i;
        found += filter[2 * (hashes[i] / 32 & (words - 1)) + 1] >> hashes[i] % 32 & 1;
    }
    return found;
}

/* Runs backwards, so that each key's chain points forward and `seen` ends with its first index. */
static void chain_repeats(const struct key_sort *sort, const uint32_t *candidates, size_t count)
{
    size_t slots = round_up_to_power_of_two(4 * count, sort->scratch_size);
    uint32_t *seen = memset(sort->scratch, 0xff, slots * sizeof *seen);
    while (count-- > 0) {
        uint32_t index = candidates[count];
        size_t slot = sort->hashes[index] & (slots - 1);
        while (seen[slot] != NO_REPEAT && sort->keys[seen[slot]] != sort->keys[index])
            slot = (slot + 1) & (slots - 1);
        sort->batch->repeats[index] = seen[slot];
        if (seen[slot] != NO_REPEAT)
            sort->shard_of[seen[slot]] = REPEATED;
        seen[slot] = index;
    }
}

static void group_by_passes(const struct key_sort *sort, size_t shards)
{
    uint32_t *firsts = sort->batch->firsts;
    const uint32_t *shard_of = sort->shard_of;
    size_t grouped = sort->batch->starts[0] = 0;
    for (size_t shard = 0; shard < shards; shard++) {
        for (size_t i = 0, count = sort->count; i < count; i++) {
            firsts[grouped] = (uint32_t)i;
            grouped += shard_of[i] == shard;
        }
        sort->batch->starts[shard + 1] = (uint32_t)grouped;
    }
}

/* A counting sort. Each shard's count becomes its end, and filling from the back makes that its
 * start. */
static void group_by_counting(const struct key_sort *sort, size_t shards)
{
    uint32_t *starts = memset(sort->batch->starts, 0, (shards + 1) * sizeof *starts);
    for (size_t i = 0; i < sort->count; i++)
        if (sort->shard_of[i] != REPEATED)
            starts[sort->shard_of[i]]++;
    for (size_t shard = 1; shard <= shards; shard++)
        starts[shard] += starts[shard - 1];
    for (size_t i = sort->count; i-- > 0;)
        if (sort->shard_of[i] != REPEATED)
            sort->batch->firsts[--starts[sort->shard_of[i]]] = (uint32_t)i;
}

/* A push nearly always has the keys of the pull before it. */
static bool is_sorted_already(const struct key_batch *batch, const uint64_t *keys, size_t count)
{
    return count > 0 && count == batch->count &&
           memcmp(keys, batch->memory.start, count * sizeof *keys) == 0;
}

bool key_batch_sort(struct key_batch *batch, const uint64_t *keys, size_t count,
                    struct shard_map map)
{
    if (is_sorted_already(batch, keys, count))
        return true;
    size_t shards = map.first_shard[map.servers];
    size_t scratch_size = 2 * round_up_to_power_of_two(2 * count, MAX_BATCH_KEYS);
    size_t numbers = (shards + 1) + (count + 1) + 3 * count + scratch_size;
    if (!pages_reserve(&batch->memory, count * sizeof *keys + numbers * sizeof(uint32_t)))
        return false;
    batch->count = count;
    if (count > 0)
        memcpy(batch->memory.start, keys, count * sizeof *keys);
    batch->starts = (uint32_t *)(batch->memory.start + count * sizeof *keys);
    batch->firsts =
        batch->starts + shards + 1; /* with a spare entry, which the branch-free loops write */
    batch->repeats = memset(batch->firsts + count + 1, 0xff, count * sizeof *batch->repeats);
    uint32_t *rest = batch->repeats + count;
    struct key_sort sort = {.batch = batch,
                            .keys = keys,
                            .count = count,
                            .shard_of = rest,
                            .hashes = rest + count,
                            .scratch = rest + 2 * count,
                            .scratch_size = scratch_size};
    hash_keys(&sort, map);
    chain_repeats(&sort, batch->firsts, find_candidates(&sort, batch->firsts));
    if (shards <= FEW_SHARDS)
        group_by_passes(&sort, shards);
    else
        group_by_counting(&sort, shards);
    batch->distinct = batch->starts[shards];
    return true;
}

void key_batch_free(struct key_batch *batch)
{
    pages_free(&batch->memory);
    batch->count = 0;
}

static void add_repeats(const struct key_batch *batch, uint32_t first, const float *rows,
                        size_t width, size_t unsummed, float *sum)
{
    for (uint32_t at = batch->repeats[first]; at != NO_REPEAT; at = batch->repeats[at]) {
        const float *row = rows + at * width;
        for (size_t i = 0; i < unsummed; i++)
            sum[i] = row[i];
        for (size_t i = unsummed; i < width; i++)
            sum[i] += row[i];
    }
}

void key_batch_gather(const struct key_batch *batch, struct index_span span, const float *rows,
                      size_t width, size_t unsummed, float *packed)
{
    const uint32_t *firsts = batch->firsts + span.first;
    for (size_t i = 0; i < span.count; i++) {
        __builtin_prefetch(rows +
                           firsts[i + PREFETCH_ROWS < span.count ? i + PREFETCH_ROWS : i] * width);
        copy_floats(packed + i * width, rows + firsts[i] * width, width);
    }
    for (size_t i = 0; key_batch_has_repeats(batch) && i < span.count; i++)
        add_repeats(batch, firsts[i], rows, width, unsummed, packed + i * width);
}

void key_batch_scatter(const struct key_batch *batch, struct index_span span, const float *packed,
                       size_t width, float *rows)
{
    const uint32_t *firsts = batch->firsts + span.first;
    const uint32_t *repeats = batch->repeats;
    for (size_t i = 0; i < span.count; i++) {
        __builtin_prefetch(
            rows + firsts[i + PREFETCH_ROWS < span.count ? i + PREFETCH_ROWS : i] * width, 1);
        copy_floats(rows + firsts[i] * width, packed + i * width, width);
    }
    for (size_t i = 0; key_batch_has_repeats(batch) && i < span.count; i++)
        for (uint32_t at = repeats[firsts[i]]; at != NO_REPEAT; at = repeats[at])
            copy_floats(rows + at * width, packed + i * width, width);
}
