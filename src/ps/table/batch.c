#include "ps/table/batch.h"

#include <string.h>

#define REPEATED UINT32_MAX

enum {
    /* Then one key in 32 that is not repeated is suspected of it. */
    SIEVE_BITS_FOR_A_KEY = 32,
    /* Up to so many, a pass for each is quicker than counters in memory. */
    FEW_SHARDS = 6,
    /* A shard's rows lie scattered in the caller's array, too unevenly for the processor to
     * foresee. */
    FETCH_LEAD = 24,
};

/* The servers wait while a batch is sorted, so the loops over all keys have no branch to
 * mispredict. */
struct sorting {
    struct batch *batch;
    const uint64_t *keys;
    size_t count;
    uint32_t *homes; /* each key's shard, or REPEATED after its first place */
    uint32_t *marks; /* the other half of its hash */
    uint32_t *spare; /* for a table of up to `spare_size` numbers */
    size_t spare_size;
};

static size_t power_of_two_from(size_t least, size_t most)
{
    size_t power = 16;
    while (power < least && power < most)
        power *= 2;
    return power;
}

static void hash_keys(const struct sorting *sorting, struct layout layout)
{
    for (size_t i = 0; i < sorting->count; i++) {
        uint64_t hash = key_hash(sorting->keys[i]);
        sorting->homes[i] = layout_shard(layout, hash);
        sorting->marks[i] = (uint32_t)(hash >> 32);
    }
}

/* Lists the places whose keys share a bit of a sieve with another. No other key is repeated. */
static size_t find_suspects(const struct sorting *sorting, uint32_t *suspects)
{
    size_t words =
        power_of_two_from(sorting->count * SIEVE_BITS_FOR_A_KEY / 32, sorting->spare_size / 2);
    uint32_t *sieve =
        memset(sorting->spare, 0, 2 * words * sizeof *sieve); /* once, twice, once... */
    const uint32_t *marks = sorting->marks;
    size_t count = sorting->count;
    for (size_t i = 0; i < count; i++) {
        uint32_t *word = &sieve[2 * (marks[i] / 32 & (words - 1))];
        uint32_t bit = 1U << marks[i] % 32;
        word[1] |= word[0] & bit;
        word[0] |= bit;
    }
    size_t found = 0;
    for (size_t i = 0; i < count; i++) {
        suspects[found] = (uint32_t)i;
        found += sieve[2 * (marks[i] / 32 & (words - 1)) + 1] >> marks[i] % 32 & 1;
    }
    return found;
}

/* From the back, so that each key's chain runs forward and `seen` ends with its first place. */
static void chain_repeats(const struct sorting *sorting, const uint32_t *suspects, size_t count)
{
    size_t slots = power_of_two_from(4 * count, sorting->spare_size);
    uint32_t *seen = memset(sorting->spare, 0xff, slots * sizeof *seen);
    while (count-- > 0) {
        uint32_t place = suspects[count];
        size_t slot = sorting->marks[place] & (slots - 1);
        while (seen[slot] != NO_REPEAT && sorting->keys[seen[slot]] != sorting->keys[place])
            slot = (slot + 1) & (slots - 1);
        sorting->batch->repeats[place] = seen[slot];
        if (seen[slot] != NO_REPEAT)
            sorting->homes[seen[slot]] = REPEATED;
        seen[slot] = place;
    }
}

static void deal_to_few(const struct sorting *sorting, size_t shards)
{
    uint32_t *firsts = sorting->batch->firsts;
    const uint32_t *homes = sorting->homes;
    size_t dealt = sorting->batch->starts[0] = 0;
    for (size_t shard = 0; shard < shards; shard++) {
        for (size_t i = 0, count = sorting->count; i < count; i++) {
            firsts[dealt] = (uint32_t)i;
            dealt += homes[i] == shard;
        }
        sorting->batch->starts[shard + 1] = (uint32_t)dealt;
    }
}

/* Each shard's count becomes its end, and filling from the back makes that its start. */
static void deal_to_many(const struct sorting *sorting, size_t shards)
{
    uint32_t *starts = memset(sorting->batch->starts, 0, (shards + 1) * sizeof *starts);
    for (size_t i = 0; i < sorting->count; i++)
        if (sorting->homes[i] != REPEATED)
            starts[sorting->homes[i]]++;
    for (size_t shard = 1; shard <= shards; shard++)
        starts[shard] += starts[shard - 1];
    for (size_t i = sorting->count; i-- > 0;)
        if (sorting->homes[i] != REPEATED)
            sorting->batch->firsts[--starts[sorting->homes[i]]] = (uint32_t)i;
}

/* A push nearly always has the keys of the pull before it. */
static bool is_sorted_already(const struct batch *batch, const uint64_t *keys, size_t count)
{
    return count > 0 && count == batch->count &&
           memcmp(keys, batch->memory.start, count * sizeof *keys) == 0;
}

bool batch_sort(struct batch *batch, const uint64_t *keys, size_t count, struct layout layout)
{
    if (is_sorted_already(batch, keys, count))
        return true;
    size_t shards = layout.firsts[layout.servers];
    size_t spare_size = 2 * power_of_two_from(2 * count, MAX_BATCH);
    size_t numbers = (shards + 1) + (count + 1) + 3 * count + spare_size;
    if (!pages_reserve(&batch->memory, count * sizeof *keys + numbers * sizeof(uint32_t)))
        return false;
    if ((batch->count = count))
        memcpy(batch->memory.start, keys, count * sizeof *keys);
    batch->starts = (uint32_t *)(batch->memory.start + count * sizeof *keys);
    batch->firsts =
        batch->starts + shards + 1; /* with one more, which the loops write in passing */
    batch->repeats = memset(batch->firsts + count + 1, 0xff, count * sizeof *batch->repeats);
    uint32_t *rest = batch->repeats + count;
    struct sorting sorting = {batch, keys, count, rest, rest + count, rest + 2 * count, spare_size};
    hash_keys(&sorting, layout);
    chain_repeats(&sorting, batch->firsts, find_suspects(&sorting, batch->firsts));
    (shards <= FEW_SHARDS ? deal_to_few : deal_to_many)(&sorting, shards);
    batch->distinct = batch->starts[shards];
    return true;
}

void batch_free(struct batch *batch)
{
    pages_free(&batch->memory);
    batch->count = 0;
}

static void add_repeats(const struct batch *batch, uint32_t first, const float *rows, size_t width,
                        size_t kept, float *sum)
{
    for (uint32_t at = batch->repeats[first]; at != NO_REPEAT; at = batch->repeats[at]) {
        const float *row = rows + at * width;
        for (size_t i = 0; i < kept; i++)
            sum[i] = row[i];
        for (size_t i = kept; i < width; i++)
            sum[i] += row[i];
    }
}

void batch_gather(const struct batch *batch, struct span span, const float *rows, size_t width,
                  size_t kept, float *packed)
{
    const uint32_t *firsts = batch->firsts + span.first;
    for (size_t i = 0; i < span.count; i++) {
        __builtin_prefetch(rows + firsts[i + FETCH_LEAD < span.count ? i + FETCH_LEAD : i] * width);
        copy_floats(packed + i * width, rows + firsts[i] * width, width);
    }
    for (size_t i = 0; batch_has_repeats(batch) && i < span.count; i++)
        add_repeats(batch, firsts[i], rows, width, kept, packed + i * width);
}

void batch_scatter(const struct batch *batch, struct span span, const float *packed, size_t width,
                   float *rows)
{
    const uint32_t *firsts = batch->firsts + span.first;
    const uint32_t *repeats = batch->repeats;
    for (size_t i = 0; i < span.count; i++) {
        __builtin_prefetch(rows + firsts[i + FETCH_LEAD < span.count ? i + FETCH_LEAD : i] * width,
                           1);
        copy_floats(rows + firsts[i] * width, packed + i * width, width);
    }
    for (size_t i = 0; batch_has_repeats(batch) && i < span.count; i++)
        for (uint32_t at = repeats[firsts[i]]; at != NO_REPEAT; at = repeats[at])
            copy_floats(rows + at * width, packed + i * width, width);
}
