#include "cli/watch/ranks.h"

#include "base/range.h"

#include <limits.h>

static const struct option_def definitions[] = {
    {"rank", .letter = 'r', .value = "LIST",
     .help = "Only these ranks, such as 0,4-7. They are counted over all nodes."},
    {0},
};

const struct option_group rank_options = {"Options", definitions, TIER_NATIVE};

bool rank_choice_read(const struct options *options, struct rank_choice *choice,
                      struct error *error)
{
    const struct option_value *value = option(options, "rank");
    *choice = (struct rank_choice){0};
    if (!value->text)
        return true;
    struct strlist list = strlist_split(options->arena, value->text, ',');
    choice->ranges = arena_alloc(options->arena, (size_t)list.count, sizeof *choice->ranges);
    choice->count = list.count;
    choice->text = ranges_normalize(options->arena, value->text);
    int parsed = 0;
    while (parsed < list.count &&
           range_parse(list.items[parsed], '-', 0, INT_MAX, &choice->ranges[parsed].low,
                       &choice->ranges[parsed].high))
        parsed++;
    if (parsed == 0 || parsed < list.count)
        return option_fail(value, error, "a list of ranks such as 0,4-7");
    return true;
}

bool rank_choice_has(const struct rank_choice *choice, int rank)
{
    for (int i = 0; i < choice->count; i++)
        if (rank >= choice->ranges[i].low && rank <= choice->ranges[i].high)
            return true;
    return choice->count == 0;
}
