#include "ps/table/batch_lookup.h"

#include "ps/rules/keys.h"

#include <string.h>

/* A collision only costs time, since each candidate's key is compared. */
static uint64_t fingerprint_of(const struct hash_table *rows, const uint64_t *keys, size_t count)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += keys[i];
    return key_hash(sum ^ key_hash(keys[0] + (uintptr_t)rows)) + count;
}

static bool cache_take(struct lookup_cache *cache, uint64_t fingerprint, uint32_t *numbers,
                       size_t count)
{
    for (size_t i = 0; i < LOOKUP_CACHE_BLOCKS; i++) {
        if (cache->fingerprints[i] == fingerprint) {
            memcpy(numbers, cache->numbers[i], count * sizeof *numbers);
            cache->fingerprints[i] = 0;
            return true;
        }
    }
    return false;
}

static void cache_put(struct lookup_cache *cache, uint64_t fingerprint, const uint32_t *numbers,
                      size_t count)
{
    size_t index = cache->next++ % LOOKUP_CACHE_BLOCKS;
    cache->fingerprints[index] = fingerprint;
    memcpy(cache->numbers[index], numbers, count * sizeof *numbers);
}

bool batch_lookup_block(struct batch_lookup *lookup, const struct batch_lookup_request *request,
                        size_t first)
{
    if (first >= request->count)
        return false;
    const struct hash_table rows = *request->rows;
    const uint64_t *keys = request->keys + first;
    struct lookup_cache *cache = request->cache;
    size_t count = request->count - first < LOOKUP_BLOCK ? request->count - first : LOOKUP_BLOCK;
    uint32_t numbers[LOOKUP_BLOCK];
    uint64_t fingerprint = cache ? fingerprint_of(request->rows, keys, count) : 0;
    if (!cache || !request->is_push || !cache_take(cache, fingerprint, numbers, count))
        hash_table_probe(&rows, keys, count, numbers);
    if (cache && !request->is_push)
        cache_put(cache, fingerprint, numbers, count);

    lookup->count = count;
    for (size_t i = 0; i < count; i++)
        lookup->rows[i] = numbers[i] < rows.count ? hash_table_row(&rows, numbers[i]) : NULL;
    for (size_t i = 0; i < PREFETCH_DISTANCE; i++) {
        lookup->rows[count + i] = NULL;
        row_prefetch(lookup->rows[i], rows.row_size);
    }
    return true;
}
