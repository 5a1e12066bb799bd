#include "ps/table/hash_table.h"

#include "ps/rules/keys.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    SMALL_PAGE = 4096,
    MIN_INDEX_SLOTS = 1024,
    /* The slots of a cache line, which are compared at once. */
    WINDOW = CACHE_LINE / sizeof(uint32_t),
    /* Load factors in percent. Rehashing starts at the first, and is done by the second. */
    REHASH_LOAD = 75,
    MAX_LOAD = 85,
    /* Rehashing work for each insertion. It is done after a growth of 1/16 + 1/64. */
    REHASH_ROWS = 16,
    PREFAULT_BYTES = 512,
    /* Insertions between two batches of rehashing. */
    REHASH_PERIOD = REHASH_BATCH / REHASH_ROWS,
};

static uint32_t *slots_of(const struct hash_index *index)
{
    return (uint32_t *)index->slots.start;
}

/* Where probing starts. It is aligned to a window, so that most look-ups read one cache line. */
static uint32_t home_position(const struct hash_index *index, uint64_t hash)
{
    return scale_to_range((uint32_t)(hash >> 32), index->size) / WINDOW * WINDOW;
}

/* The hash's lowest bits, moved to the top: neither the shard nor the home depends much on them. */
static uint32_t tag_of(const struct hash_index *index, uint64_t hash)
{
    return __builtin_bswap32((uint32_t)hash) & ~index->number_mask;
}

static void prefetch_window(const struct hash_index *index, uint64_t hash)
{
    __builtin_prefetch(&slots_of(index)[home_position(index, hash)]);
}

static uint32_t next_position(const struct hash_index *index, uint32_t position)
{
    return position + 1 == index->size ? 0 : position + 1;
}

static uint32_t slot_row_number(const struct hash_index *index, uint32_t slot)
{
    return (slot & index->number_mask) - 1; /* NO_ROW for an empty slot */
}

/* A bit for each of a window's slots that is empty or has `tag` under `mask`. It is branch-free,
 * because a mispredicted branch would discard the prefetches in flight. */
static inline uint32_t match_window(const uint32_t *window, uint32_t mask, uint32_t tag)
{
#ifdef __SSE2__
    __m128i matches[WINDOW / 4];
    for (size_t i = 0; i < WINDOW / 4; i++) {
        __m128i four = _mm_load_si128((const __m128i *)window + i);
        __m128i tags = _mm_and_si128(four, _mm_set1_epi32((int)mask));
        matches[i] = _mm_or_si128(_mm_cmpeq_epi32(tags, _mm_set1_epi32((int)tag)),
                                  _mm_cmpeq_epi32(four, _mm_setzero_si128()));
    }
    return (uint32_t)_mm_movemask_epi8(_mm_packs_epi16(_mm_packs_epi32(matches[0], matches[1]),
                                                       _mm_packs_epi32(matches[2], matches[3])));
#else
    uint32_t matches = 0;
    for (uint32_t i = 0; i < WINDOW; i++)
        matches |= (uint32_t)((window[i] == 0) | ((window[i] & mask) == tag)) << i;
    return matches;
#endif
}

static inline uint32_t probe(const struct hash_index *index, uint32_t position, uint32_t mask,
                             uint32_t tag)
{
    for (;; position = next_position(index, position | (WINDOW - 1))) {
        uint32_t matches = match_window(slots_of(index) + position / WINDOW * WINDOW, mask, tag) >>
                           position % WINDOW;
        if (matches)
            return position + (uint32_t)__builtin_ctz(matches);
    }
}

/* The first position from `position` on whose slot is empty or has the tag. */
static inline uint32_t probe_tag(const struct hash_index *index, uint32_t position, uint32_t tag)
{
    return probe(index, position, ~index->number_mask, tag);
}

/* The position of the key's slot, or else of the empty slot where it would go. */
static uint32_t find_position(const struct hash_table *table, const struct hash_index *index,
                              uint64_t key)
{
    uint64_t hash = key_hash(key);
    uint32_t tag = tag_of(index, hash);
    for (uint32_t position = home_position(index, hash);;
         position = next_position(index, position)) {
        position = probe_tag(index, position, tag);
        uint32_t number = slot_row_number(index, slots_of(index)[position]);
        if (number == NO_ROW || hash_table_row(table, number)->key == key)
            return position;
    }
}

static void index_add(const struct hash_index *index, uint64_t hash, uint32_t number)
{
    uint32_t position = probe(index, home_position(index, hash), UINT32_MAX, 0);
    slots_of(index)[position] = tag_of(index, hash) | (number + 1);
}

/* Backward-shift deletion, which leaves no tombstone for look-ups to step over. */
static void index_remove(const struct hash_table *table, const struct hash_index *index,
                         uint64_t key)
{
    uint32_t *slots = slots_of(index);
    uint32_t gap = find_position(table, index, key);
    for (uint32_t position = next_position(index, gap); slots[position];
         position = next_position(index, position)) {
        uint32_t home = home_position(
            index, key_hash(hash_table_row(table, slot_row_number(index, slots[position]))->key));
        bool stays =
            gap < position ? home > gap && home <= position : home > gap || home <= position;
        if (!stays) {
            slots[gap] = slots[position];
            gap = position;
        }
    }
    slots[gap] = 0;
}

static size_t capacity_at(const struct hash_index *index, size_t load)
{
    return index->size * load / 100;
}

/* Not the size of its pages, which may be 64 KiB each. */
static size_t index_bytes(const struct hash_index *index)
{
    return index->size * sizeof(uint32_t);
}

static bool index_init(struct hash_index *index, size_t size)
{
    size = (size + WINDOW - 1) / WINDOW * WINDOW;
    *index = (struct hash_index){.size = (uint32_t)size};
    index->number_mask = UINT32_MAX >> __builtin_clz(index->size);
    return pages_grow(&index->slots, index_bytes(index));
}

static void drop_next_index(struct hash_table *table)
{
    pages_free(&table->next_index.slots);
    table->next_index = (struct hash_index){0};
    table->prefaulted = table->rehashed = 0;
}

static void rehash_batch(struct hash_table *table)
{
    struct hash_index *next = &table->next_index;
    uint64_t hashes[REHASH_BATCH];
    uint32_t count = table->count - table->rehashed < REHASH_BATCH ? table->count - table->rehashed
                                                                   : REHASH_BATCH;
    for (uint32_t i = 0; i < count; i++) {
        hashes[i] = key_hash(hash_table_row(table, table->rehashed + i)->key);
        prefetch_window(next, hashes[i]);
    }
    for (uint32_t i = 0; i < count; i++)
        index_add(next, hashes[i], table->rehashed++);
    if (table->rehashed < table->count)
        return;
    struct hash_index old = table->index;
    table->index = *next;
    *next = old;
    drop_next_index(table);
}

/* One insertion's part of the rehashing. The new index's pages are faulted in first and in order,
 * or the first few rows would fault them all at once. */
static void rehash_step(struct hash_table *table)
{
    if (table->prefaulted < index_bytes(&table->next_index)) {
        if (table->prefaulted % SMALL_PAGE == 0)
            table->next_index.slots.start[table->prefaulted] = 0;
        table->prefaulted += PREFAULT_BYTES;
    } else if (table->count % REHASH_PERIOD == 0) {
        rehash_batch(table);
    }
}

static bool reserve_index(struct hash_table *table, size_t wanted)
{
    if (wanted <= capacity_at(&table->index, REHASH_LOAD))
        return true;
    if (wanted > capacity_at(&table->next_index, REHASH_LOAD)) {
        /* Growing by half keeps the index below 8 bytes a row. */
        size_t size =
            (wanted > MIN_INDEX_SLOTS / 2 ? wanted : MIN_INDEX_SLOTS / 2) * 150 / REHASH_LOAD;
        drop_next_index(table);
        if (!index_init(&table->next_index, size)) {
            drop_next_index(table);
            return false;
        }
    }
    /* Only a batch that is large compared with the table outruns the incremental rehashing, and
     * such a batch takes long anyway. */
    while (wanted > capacity_at(&table->index, MAX_LOAD))
        rehash_batch(table);
    return true;
}

void hash_table_init(struct hash_table *table, size_t floats)
{
    *table = (struct hash_table){.row_size = sizeof(struct sparse_row) + floats * sizeof(float)};
}

void hash_table_free(struct hash_table *table)
{
    pages_free(&table->memory);
    pages_free(&table->index.slots);
    drop_next_index(table);
    *table = (struct hash_table){.row_size = table->row_size};
}

uint32_t hash_table_find(const struct hash_table *table, uint64_t key)
{
    const struct hash_index *index = &table->index;
    return index->size ? slot_row_number(index, slots_of(index)[find_position(table, index, key)])
                       : NO_ROW;
}

void hash_table_prefetch(const struct hash_table *table, uint64_t key)
{
    if (table->index.size)
        prefetch_window(&table->index, key_hash(key));
}

void hash_table_probe(const struct hash_table *table, const uint64_t *keys, size_t count,
                      uint32_t *numbers)
{
    const struct hash_index index = table->index;
    uint64_t hashes[LOOKUP_BLOCK + PREFETCH_DISTANCE];
    if (index.size == 0) {
        memset(numbers, 0xff, count * sizeof *numbers);
        return;
    }
    for (size_t i = 0; i < count; i++)
        hashes[i] = key_hash(keys[i]);
    for (size_t i = 0; i < PREFETCH_DISTANCE; i++) {
        hashes[count + i] = 0;
        prefetch_window(&index, hashes[i]);
    }
    for (size_t i = 0; i < count; i++) {
        prefetch_window(&index, hashes[i + PREFETCH_DISTANCE]);
        uint32_t position =
            probe_tag(&index, home_position(&index, hashes[i]), tag_of(&index, hashes[i]));
        numbers[i] = slot_row_number(&index, slots_of(&index)[position]);
    }
}

bool hash_table_reserve(struct hash_table *table, size_t more)
{
    if (more > MAX_ROWS - table->count)
        return false;
    size_t wanted = table->count + more;
    if (!pages_reserve(&table->memory, wanted * table->row_size))
        return false;
    return reserve_index(table, wanted);
}

static void index_row(struct hash_table *table, uint32_t number)
{
    uint64_t hash = key_hash(hash_table_row(table, number)->key);
    index_add(&table->index, hash, number);
    if (number < table->rehashed)
        index_add(&table->next_index, hash, number);
}

static void unindex_row(struct hash_table *table, uint32_t number)
{
    uint64_t key = hash_table_row(table, number)->key;
    index_remove(table, &table->index, key);
    if (number < table->rehashed)
        index_remove(table, &table->next_index, key);
}

uint32_t hash_table_add(struct hash_table *table, uint64_t key)
{
    uint32_t number = table->count++;
    *hash_table_row(table, number) = (struct sparse_row){.key = key};
    index_row(table, number);
    if (table->next_index.size)
        rehash_step(table);
    return number;
}

void hash_table_remove(struct hash_table *table, uint32_t number)
{
    uint32_t last = table->count - 1;
    unindex_row(table, number);
    if (number != last) {
        unindex_row(table, last);
        memcpy(hash_table_row(table, number), hash_table_row(table, last), table->row_size);
        index_row(table, number);
    }
    table->count = last;
    table->rehashed = table->rehashed < last ? table->rehashed : last;
}

void hash_table_trim(struct hash_table *table)
{
    pages_trim(&table->memory, table->count * table->row_size);
}

uint32_t hash_table_pick_victim(struct hash_table *table)
{
    /* Halving, so that even a table of hot rows gives one up within a few turns. */
    for (;; table->clock_hand++) {
        table->clock_hand = table->clock_hand < table->count ? table->clock_hand : 0;
        struct sparse_row *row = hash_table_row(table, table->clock_hand);
        if (row->use_count == 0)
            return table->clock_hand++;
        row->use_count /= 2;
    }
}

void hash_table_rekey(struct hash_table *table, uint32_t number, uint64_t key)
{
    unindex_row(table, number);
    *hash_table_row(table, number) = (struct sparse_row){.key = key};
    index_row(table, number);
}

size_t hash_table_bytes(const struct hash_table *table)
{
    return table->count * table->row_size + index_bytes(&table->index) +
           index_bytes(&table->next_index);
}
