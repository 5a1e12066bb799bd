#include "base/range.h"

#include "base/buffer.h"
#include "base/strlist.h"
#include "base/text.h"

#include <limits.h>
#include <stdlib.h>

struct int_range {
    int low;
    int high;
};

bool range_parse(const char *text, char separator, int min, int max, int *low, int *high)
{
    struct arena arena = {0};
    struct strlist ends = strlist_split(&arena, text, separator);
    bool valid = false;
    if ((ends.count == 1 || ends.count == 2) && text_to_int(ends.items[0], min, max, low))
        valid = text_to_int(ends.items[ends.count - 1], *low, max, high);
    arena_free(&arena);
    return valid;
}

static int by_low_end(const void *left, const void *right)
{
    return ((const struct int_range *)left)->low - ((const struct int_range *)right)->low;
}

const char *ranges_normalize(struct arena *arena, const char *list)
{
    struct strlist pieces = strlist_split(arena, list, ',');
    struct int_range *ranges = arena_alloc(arena, (size_t)pieces.count, sizeof *ranges);
    size_t count = 0;
    for (int i = 0; i < pieces.count; i++)
        count +=
            range_parse(pieces.items[i], '-', 0, INT_MAX, &ranges[count].low, &ranges[count].high);
    qsort(ranges, count, sizeof *ranges, by_low_end);
    struct buffer text = {0};
    for (size_t i = 0; i < count;) {
        struct int_range joined = ranges[i++];
        for (; i < count && ranges[i].low - 1 <= joined.high; i++)
            joined.high = ranges[i].high > joined.high ? ranges[i].high : joined.high;
        buffer_printf(&text, "%s%d", text.length ? "," : "", joined.low);
        if (joined.high > joined.low)
            buffer_printf(&text, "-%d", joined.high);
    }
    return buffer_finish(&text, arena);
}
