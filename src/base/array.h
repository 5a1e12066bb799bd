/* Growing arrays in an arena, and a stable sort. */
#pragma once

#include "base/alloc.h"

/* Appends a zeroed item to `items`, adds one to `count`, and returns the item. The array may move.
 * Its capacity is the count rounded up to a power of two, so all of it must come from this. */
#define ARRAY_ADD(arena, items, count)                                 \
    ((__typeof__(items))array_add((arena), (void *)&(items), &(count), \
                                  sizeof(__typeof__(*(items)))))

void *array_add(struct arena *arena, void *items_pointer, int *count, size_t item_size);

/* As qsort(), but equal items keep their order. `items` may be NULL if there are none. */
void array_sort(void *items, int count, size_t item_size,
                int (*compare)(const void *, const void *));

/* -1, 0 or 1, for comparison functions. */
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))
