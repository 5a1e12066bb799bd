#include "base/bitset.h"

#include "base/buffer.h"
#include "base/range.h"
#include "base/strlist.h"

static unsigned long bit_of(int number)
{
    return 1UL << (number % BITSET_WORD_BITS);
}

void bitset_add(struct bitset *set, int number)
{
    if (number >= 0 && number < BITSET_SIZE)
        set->words[number / BITSET_WORD_BITS] |= bit_of(number);
}

bool bitset_has(const struct bitset *set, int number)
{
    return number >= 0 && number < BITSET_SIZE &&
           (set->words[number / BITSET_WORD_BITS] & bit_of(number));
}

int bitset_count(const struct bitset *set)
{
    int count = 0;
    for (size_t i = 0; i < COUNT_OF(set->words); i++)
        count += __builtin_popcountl(set->words[i]);
    return count;
}

int bitset_next(const struct bitset *set, int from)
{
    for (int number = from; number < BITSET_SIZE; number++)
        if (bitset_has(set, number))
            return number;
    return -1;
}

void bitset_unite(struct bitset *set, const struct bitset *other)
{
    for (size_t i = 0; i < COUNT_OF(set->words); i++)
        set->words[i] |= other->words[i];
}

void bitset_intersect(struct bitset *set, const struct bitset *other)
{
    for (size_t i = 0; i < COUNT_OF(set->words); i++)
        set->words[i] &= other->words[i];
}

void bitset_subtract(struct bitset *set, const struct bitset *other)
{
    for (size_t i = 0; i < COUNT_OF(set->words); i++)
        set->words[i] &= ~other->words[i];
}

static bool add_range(struct bitset *set, const char *range, int max)
{
    int first;
    int last;
    if (!range_parse(range, '-', 0, max, &first, &last))
        return false;
    for (int number = first; number <= last; number++)
        bitset_add(set, number);
    return true;
}

bool bitset_parse(struct bitset *set, const char *text, int max)
{
    struct arena arena = {0};
    struct strlist ranges = strlist_split(&arena, text, ',');
    bool valid = true;
    *set = (struct bitset){0};
    for (int i = 0; valid && i < ranges.count; i++)
        valid = add_range(set, ranges.items[i], max);
    arena_free(&arena);
    return valid;
}

const char *bitset_format(struct arena *arena, const struct bitset *set, int offset)
{
    struct buffer list = {0};
    for (int first = bitset_next(set, 0); first >= 0;) {
        int last = first;
        while (bitset_has(set, last + 1))
            last++;
        buffer_printf(&list, "%s%d", list.length ? "," : "", first + offset);
        if (last > first)
            buffer_printf(&list, "-%d", last + offset);
        first = bitset_next(set, last + 1);
    }
    return buffer_finish(&list, arena);
}
