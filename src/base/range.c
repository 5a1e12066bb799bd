#include "base/range.h"

#include "base/strlist.h"
#include "base/text.h"

bool range_parse(const char *text, char separator, int min, int max, int *low, int *high)
{
    struct arena arena = {0};
    struct strlist ends = strlist_split(&arena, text, separator);
    bool valid = ends.count >= 1 && ends.count <= 2 && text_to_int(ends.items[0], min, max, low) &&
                 text_to_int(ends.items[ends.count - 1], *low, max, high);
    arena_free(&arena);
    return valid;
}
