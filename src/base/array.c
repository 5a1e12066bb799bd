#include "base/array.h"

#include <stdlib.h>
#include <string.h>

void *array_add(struct arena *arena, void *items_pointer, int *count, size_t item_size)
{
    char *items;
    size_t used = (size_t)*count;
    memcpy((void *)&items, items_pointer, sizeof items);
    if ((used & (used - 1)) == 0) {
        char *larger = arena_alloc(arena, used ? 2 * used : 1, item_size);
        if (used)
            memcpy(larger, items, used * item_size);
        items = larger;
        memcpy(items_pointer, (void *)&items, sizeof items);
    }
    ++*count;
    return memset(items + used * item_size, 0, item_size);
}

struct array_order {
    const char *items;
    size_t item_size;
    int (*compare)(const void *, const void *);
};

static int compare_indexes(const void *left, const void *right, void *context)
{
    const struct array_order *order = context;
    size_t a = *(const size_t *)left, b = *(const size_t *)right;
    int result =
        order->compare(order->items + a * order->item_size, order->items + b * order->item_size);
    return result ? result : COMPARE(a, b);
}

void array_sort(void *items, int count, size_t item_size,
                int (*compare)(const void *, const void *))
{
    if (count < 2)
        return;
    size_t length = (size_t)count;
    char *unsorted = memcpy(xcalloc(length, item_size), items, length * item_size);
    size_t *indexes = xcalloc(length, sizeof *indexes);
    for (size_t i = 0; i < length; i++)
        indexes[i] = i;
    qsort_r(indexes, length, sizeof *indexes, compare_indexes,
            &(struct array_order){.items = unsorted, .item_size = item_size, .compare = compare});
    for (size_t i = 0; i < length; i++)
        memcpy((char *)items + i * item_size, unsorted + indexes[i] * item_size, item_size);
    free(indexes);
    free(unsorted);
}
