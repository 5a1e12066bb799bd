#include "job/node_count.h"

#include "base/range.h"
#include "base/strlist.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static int by_value(const void *left, const void *right)
{
    return *(const int *)left - *(const int *)right;
}

bool node_count_parse(struct arena *arena, const char *text, struct node_count *count)
{
    *count = (struct node_count){0};
    if (!strchr(text, ','))
        return range_parse(text, ':', 1, MAX_NODES, &count->min, &count->max);
    struct strlist pieces = strlist_split(arena, text, ',');
    int sizes[MAX_NODE_SIZES];
    for (int i = 0; i < pieces.count; i++)
        if (i == MAX_NODE_SIZES || !text_to_int(pieces.items[i], 1, MAX_NODES, &sizes[i]))
            return false;
    qsort(sizes, (size_t)pieces.count, sizeof *sizes, by_value);
    struct strlist distinct = {0};
    for (int i = 0; i < pieces.count; i++) {
        if (sizes[i] > count->max)
            strlist_add(arena, &distinct, arena_printf(arena, "%d", sizes[i]));
        count->min = sizes[0];
        count->max = sizes[i];
    }
    if (distinct.count <= count->max - count->min)
        count->sizes = strlist_join(arena, &distinct, ",");
    return true;
}

const char *node_count_format(struct arena *arena, struct node_count count)
{
    if (count.min == count.max)
        return arena_printf(arena, "%d", count.min);
    return text_is_blank(count.sizes) ? arena_printf(arena, "%d:%d", count.min, count.max)
                                      : count.sizes;
}

/* The sizes on either side of a number of nodes that is at least `min` and below `max`. */
struct adjacent_sizes {
    int at_most, above;
};

static struct adjacent_sizes sizes_around(struct node_count count, int nodes)
{
    if (text_is_blank(count.sizes))
        return (struct adjacent_sizes){nodes, nodes + 1};
    struct adjacent_sizes found = {count.min, count.max};
    for (const char *at = count.sizes; at; at = strchr(at, ',')) {
        at += *at == ',';
        long size = strtol(at, NULL, 10);
        if (size <= nodes && size > found.at_most)
            found.at_most = (int)size;
        else if (size > nodes && size < found.above)
            found.above = (int)size;
    }
    return found;
}

int node_count_fit(struct node_count count, int nodes)
{
    if (nodes < count.min)
        return 0;
    return nodes >= count.max ? count.max : sizes_around(count, nodes).at_most;
}

int node_count_next(struct node_count count, int nodes)
{
    if (nodes >= count.max)
        return 0;
    return nodes < count.min ? count.min : sizes_around(count, nodes).above;
}

struct node_count node_count_limit(struct arena *arena, struct node_count count, int nodes)
{
    int max = node_count_fit(count, nodes);
    /* With one size left, a job that has spares would no longer go on when a node is stopped. */
    if (max == count.min && nodes > max)
        max = node_count_next(count, max);
    if (max == 0)
        return count;
    if (text_is_blank(count.sizes))
        return (struct node_count){count.min, max};
    struct strlist kept = {0};
    for (int size = count.min; size && size <= max; size = node_count_next(count, size))
        strlist_add(arena, &kept, arena_printf(arena, "%d", size));
    return (struct node_count){count.min, max, strlist_join(arena, &kept, ",")};
}
