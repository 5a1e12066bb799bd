#include "ps/table/rows.h"

#include "ps/rules/keys.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    SMALL_PAGE = 4096,
    SMALLEST_INDEX = 1024,
    /* The slots of a cache line, which are compared at once. */
    WINDOW = CACHE_LINE / sizeof(uint32_t), /* In hundredths of the index. The next one is begun at
                                             * the first, and is ready by the second.
                                             */
    BUSY_LOAD = 75,
    FULL_LOAD = 85,
    /* Of the next index, for each new row. It is ready after a growth of 1/16 + 1/64, within that.
     */
    ROWS_INDEXED = 16,
    BYTES_TOUCHED = 512,
    /* Rows are indexed in runs, so that their slots can be fetched ahead. */
    INDEXING_RUN = ROWS_BATCH / ROWS_INDEXED,
};

static uint32_t *slots_of(const struct row_index *index)
{
    return (uint32_t *)index->slots.start;
}

/* The start of a window, so that most searches read one cache line. */
static uint32_t home_of(const struct row_index *index, uint64_t hash)
{
    return spread((uint32_t)(hash >> 32), index->size) / WINDOW * WINDOW;
}

/* The hash's lowest bits, moved to the top: neither the shard nor the home depends much on them. */
static uint32_t tag_of(const struct row_index *index, uint64_t hash)
{
    return __builtin_bswap32((uint32_t)hash) & ~index->number_mask;
}

static void fetch_window(const struct row_index *index, uint64_t hash)
{
    __builtin_prefetch(&slots_of(index)[home_of(index, hash)]);
}

static uint32_t after(const struct row_index *index, uint32_t place)
{
    return place + 1 == index->size ? 0 : place + 1;
}

static uint32_t number_in(const struct row_index *index, uint32_t slot)
{
    return (slot & index->number_mask) - 1; /* NO_ROW for an empty slot */
}

/* A bit for each of a window's slots that is empty or has `tag` under `mask`. How far along that is
 * cannot be predicted, and a wrong guess throws away the fetches in flight, so there is no branch.
 */
static inline uint32_t stops_in(const uint32_t *window, uint32_t mask, uint32_t tag)
{
#ifdef __SSE2__
    __m128i stops[WINDOW / 4];
    for (size_t i = 0; i < WINDOW / 4; i++) {
        __m128i four = _mm_load_si128((const __m128i *)window + i);
        __m128i tags = _mm_and_si128(four, _mm_set1_epi32((int)mask));
        stops[i] = _mm_or_si128(_mm_cmpeq_epi32(tags, _mm_set1_epi32((int)tag)),
                                _mm_cmpeq_epi32(four, _mm_setzero_si128()));
    }
    return (uint32_t)_mm_movemask_epi8(
        _mm_packs_epi16(_mm_packs_epi32(stops[0], stops[1]), _mm_packs_epi32(stops[2], stops[3])));
#else
    uint32_t stops = 0;
    for (uint32_t i = 0; i < WINDOW; i++)
        stops |= (uint32_t)((window[i] == 0) | ((window[i] & mask) == tag)) << i;
    return stops;
#endif
}

static inline uint32_t next_stop(const struct row_index *index, uint32_t place, uint32_t mask,
                                 uint32_t tag)
{
    for (;; place = after(index, place | (WINDOW - 1))) {
        uint32_t stops =
            stops_in(slots_of(index) + place / WINDOW * WINDOW, mask, tag) >> place % WINDOW;
        if (stops)
            return place + (uint32_t)__builtin_ctz(stops);
    }
}

/* From `place` on, the first that is empty or has the tag. */
static inline uint32_t next_candidate(const struct row_index *index, uint32_t place, uint32_t tag)
{
    return next_stop(index, place, ~index->number_mask, tag);
}

/* The key's place, or else the empty one where it would go. */
static uint32_t place_of(const struct rows *rows, const struct row_index *index, uint64_t key)
{
    uint64_t hash = key_hash(key);
    uint32_t tag = tag_of(index, hash);
    for (uint32_t place = home_of(index, hash);; place = after(index, place)) {
        place = next_candidate(index, place, tag);
        uint32_t number = number_in(index, slots_of(index)[place]);
        if (number == NO_ROW || rows_at(rows, number)->key == key)
            return place;
    }
}

static void index_add(const struct row_index *index, uint64_t hash, uint32_t number)
{
    uint32_t place = next_stop(index, home_of(index, hash), UINT32_MAX, 0);
    slots_of(index)[place] = tag_of(index, hash) | (number + 1);
}

/* Later slots of the run move up, so that no marker is left for look-ups to step over. */
static void index_remove(const struct rows *rows, const struct row_index *index, uint64_t key)
{
    uint32_t *slots = slots_of(index);
    uint32_t gap = place_of(rows, index, key);
    for (uint32_t place = after(index, gap); slots[place]; place = after(index, place)) {
        uint32_t home =
            home_of(index, key_hash(rows_at(rows, number_in(index, slots[place]))->key));
        bool stays = gap < place ? home > gap && home <= place : home > gap || home <= place;
        if (!stays) {
            slots[gap] = slots[place];
            gap = place;
        }
    }
    slots[gap] = 0;
}

static size_t room_in(const struct row_index *index, size_t load)
{
    return index->size * load / 100;
}

/* Not the size of its pages, which may be 64 KiB each. */
static size_t index_bytes(const struct row_index *index)
{
    return index->size * sizeof(uint32_t);
}

static bool index_make(struct row_index *index, size_t size)
{
    size = (size + WINDOW - 1) / WINDOW * WINDOW;
    *index = (struct row_index){.size = (uint32_t)size};
    index->number_mask = UINT32_MAX >> __builtin_clz(index->size);
    return pages_grow(&index->slots, index_bytes(index));
}

static void drop_next_index(struct rows *rows)
{
    pages_free(&rows->next_index.slots);
    rows->next_index = (struct row_index){0};
    rows->touched = rows->indexed = 0;
}

static void index_more_rows(struct rows *rows)
{
    struct row_index *next = &rows->next_index;
    uint64_t hashes[ROWS_BATCH];
    uint32_t count =
        rows->count - rows->indexed < ROWS_BATCH ? rows->count - rows->indexed : ROWS_BATCH;
    for (uint32_t i = 0; i < count; i++) {
        hashes[i] = key_hash(rows_at(rows, rows->indexed + i)->key);
        fetch_window(next, hashes[i]);
    }
    for (uint32_t i = 0; i < count; i++)
        index_add(next, hashes[i], rows->indexed++);
    if (rows->indexed < rows->count)
        return;
    struct row_index old = rows->index;
    rows->index = *next;
    *next = old;
    drop_next_index(rows);
}

/* Its pages are faulted in first and in order, or the first few rows would fault them all at once.
 */
static void build_next_index(struct rows *rows)
{
    if (rows->touched < index_bytes(&rows->next_index)) {
        if (rows->touched % SMALL_PAGE == 0)
            rows->next_index.slots.start[rows->touched] = 0;
        rows->touched += BYTES_TOUCHED;
    } else if (rows->count % INDEXING_RUN == 0) {
        index_more_rows(rows);
    }
}

static bool reserve_index(struct rows *rows, size_t wanted)
{
    if (wanted <= room_in(&rows->index, BUSY_LOAD))
        return true;
    if (wanted > room_in(&rows->next_index, BUSY_LOAD)) {
        /* Half as large again keeps the index below 8 bytes a row. */
        size_t size = (wanted > SMALLEST_INDEX / 2 ? wanted : SMALLEST_INDEX / 2) * 150 / BUSY_LOAD;
        drop_next_index(rows);
        if (!index_make(&rows->next_index, size)) {
            drop_next_index(rows);
            return false;
        }
    }
    /* Only a batch that is large beside the table finds it unready, and so is no small task itself.
     */
    while (wanted > room_in(&rows->index, FULL_LOAD))
        index_more_rows(rows);
    return true;
}

void rows_init(struct rows *rows, size_t floats)
{
    *rows = (struct rows){.row_size = sizeof(struct row) + floats * sizeof(float)};
}

void rows_free(struct rows *rows)
{
    pages_free(&rows->memory);
    pages_free(&rows->index.slots);
    drop_next_index(rows);
    *rows = (struct rows){.row_size = rows->row_size};
}

uint32_t rows_find(const struct rows *rows, uint64_t key)
{
    const struct row_index *index = &rows->index;
    return index->size ? number_in(index, slots_of(index)[place_of(rows, index, key)]) : NO_ROW;
}

void rows_expect(const struct rows *rows, uint64_t key)
{
    if (rows->index.size)
        fetch_window(&rows->index, key_hash(key));
}

void rows_guess(const struct rows *rows, const uint64_t *keys, size_t count, uint32_t *numbers)
{
    const struct row_index index = rows->index;
    uint64_t hashes[SEARCH_RUN + ROWS_LEAD];
    if (index.size == 0) {
        memset(numbers, 0xff, count * sizeof *numbers);
        return;
    }
    for (size_t i = 0; i < count; i++)
        hashes[i] = key_hash(keys[i]);
    for (size_t i = 0; i < ROWS_LEAD; i++) {
        hashes[count + i] = 0;
        fetch_window(&index, hashes[i]);
    }
    for (size_t i = 0; i < count; i++) {
        fetch_window(&index, hashes[i + ROWS_LEAD]);
        uint32_t place =
            next_candidate(&index, home_of(&index, hashes[i]), tag_of(&index, hashes[i]));
        numbers[i] = number_in(&index, slots_of(&index)[place]);
    }
}

bool rows_reserve(struct rows *rows, size_t more)
{
    if (more > MAX_ROWS - rows->count)
        return false;
    size_t wanted = rows->count + more;
    return pages_reserve(&rows->memory, wanted * rows->row_size) && reserve_index(rows, wanted);
}

static void enter(struct rows *rows, uint32_t number)
{
    uint64_t hash = key_hash(rows_at(rows, number)->key);
    index_add(&rows->index, hash, number);
    if (number < rows->indexed)
        index_add(&rows->next_index, hash, number);
}

static void withdraw(struct rows *rows, uint32_t number)
{
    uint64_t key = rows_at(rows, number)->key;
    index_remove(rows, &rows->index, key);
    if (number < rows->indexed)
        index_remove(rows, &rows->next_index, key);
}

uint32_t rows_add(struct rows *rows, uint64_t key)
{
    uint32_t number = rows->count++;
    *rows_at(rows, number) = (struct row){.key = key};
    enter(rows, number);
    if (rows->next_index.size)
        build_next_index(rows);
    return number;
}

void rows_remove(struct rows *rows, uint32_t number)
{
    uint32_t last = rows->count - 1;
    withdraw(rows, number);
    if (number != last) {
        withdraw(rows, last);
        memcpy(rows_at(rows, number), rows_at(rows, last), rows->row_size);
        enter(rows, number);
    }
    rows->count = last;
    rows->indexed = rows->indexed < last ? rows->indexed : last;
}

void rows_trim(struct rows *rows)
{
    pages_trim(&rows->memory, rows->count * rows->row_size);
}

uint32_t rows_coldest(struct rows *rows)
{
    /* Halving, so that even a table of hot rows gives one up within a few turns. */
    for (;; rows->hand++) {
        rows->hand = rows->hand < rows->count ? rows->hand : 0;
        struct row *row = rows_at(rows, rows->hand);
        if (row->heat == 0)
            return rows->hand++;
        row->heat /= 2;
    }
}

void rows_rekey(struct rows *rows, uint32_t number, uint64_t key)
{
    withdraw(rows, number);
    *rows_at(rows, number) = (struct row){.key = key};
    enter(rows, number);
}

size_t rows_bytes(const struct rows *rows)
{
    return rows->count * rows->row_size + index_bytes(&rows->index) +
           index_bytes(&rows->next_index);
}
