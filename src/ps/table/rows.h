/* Rows of one size, found by key. It is for one thread, and knows nothing of what a row holds.
 *
 * Rows lie end to end with no gaps, so walking them is as quick as memory. The index beside them is
 * an open table of 4-byte slots, each with a row's number and as much of its hash as there is room
 * for. A larger index is built a little with each new row, while the old one still serves. */
#pragma once

#include "ps/table/pages.h"

#include <stdint.h>

#define NO_ROW UINT32_MAX

enum {
    /* Leaves a slot two bits of the hash. */
    MAX_ROWS = 1 << 29,
    CACHE_LINE = 64,
    /* Of rows that go into a new index together, with their slots fetched first. */
    ROWS_BATCH = 64,
    /* Enough keys for the first one's memory to arrive while the last is asked for. */
    ROWS_LEAD = 16,
    SEARCH_RUN = 1024,
};

/* Aligned as a float is, so that no row is padded. */
typedef uint64_t packed_key __attribute__((aligned(4)));

struct row {
    packed_key key;
    uint32_t written : 24; /* the `epoch` of its last change */
    uint32_t heat : 8;     /* rises with use, and falls as eviction passes it over */
    float values[];
};

struct row_index {
    struct pages slots;
    uint32_t size;
    uint32_t number_mask; /* the low bits of a slot, which hold the row's number + 1 */
};

struct rows {
    size_t row_size;
    struct pages memory;
    uint32_t count;
    struct row_index index;

    struct row_index next_index;
    size_t touched;   /* bytes of that */
    uint32_t indexed; /* rows in that */

    uint32_t hand; /* where the search for a cold row goes on */
};

void rows_init(struct rows *rows, size_t floats);
void rows_free(struct rows *rows);

static inline struct row *rows_at(const struct rows *rows, uint32_t number)
{
    return (struct row *)(rows->memory.start + number * rows->row_size);
}

uint32_t rows_find(const struct rows *rows, uint64_t key);

/* Begins to fetch what a look-up of the key will read first. */
void rows_expect(const struct rows *rows, uint64_t key);

/* For each of up to SEARCH_RUN keys, a row that is likely to be its own, or NO_ROW if it surely has
 * none. */
void rows_guess(const struct rows *rows, const uint64_t *keys, size_t count, uint32_t *numbers);

static inline void row_fetch(const struct row *row, size_t row_size)
{
    const char *start = (const char *)row;
    if (!row)
        return;
    __builtin_prefetch(start);
    __builtin_prefetch(start + row_size - 1);
    for (size_t offset = CACHE_LINE; offset + CACHE_LINE / 4 < row_size; offset += CACHE_LINE)
        __builtin_prefetch(start + offset);
}

/* Makes sure that so many rows can be added. Pointers to rows do not survive it. */
bool rows_reserve(struct rows *rows, size_t more);
/* The key must be absent, and room reserved. The row's values are not set. */
uint32_t rows_add(struct rows *rows, uint64_t key);

/* The last row takes the number of the one that is removed. */
void rows_remove(struct rows *rows, uint32_t number);
/* Gives back the memory of removed rows. */
void rows_trim(struct rows *rows);

/* Finds a row that was little used of late. There must be one. */
uint32_t rows_coldest(struct rows *rows);
/* Gives a row to another key, which must be absent. No other row moves. */
void rows_rekey(struct rows *rows, uint32_t number, uint64_t key);

/* What the rows and the index take, without room that was never touched. */
size_t rows_bytes(const struct rows *rows);
