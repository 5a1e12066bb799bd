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
    struct strlist pieces = strlist_split(options->arena, value->text, ',');
    choice->ranges = arena_alloc(options->arena, (size_t)pieces.count, sizeof *choice->ranges);
    choice->count = pieces.count;
    choice->text = ranges_tidy(options->arena, value->text);
    bool valid = pieces.count > 0;
    for (int i = 0; valid && i < pieces.count; i++)
        valid = range_parse(pieces.items[i], '-', 0, INT_MAX, &choice->ranges[i].low,
                            &choice->ranges[i].high);
    return valid || option_fail(value, error, "a list of ranks such as 0,4-7");
}

bool rank_choice_has(const struct rank_choice *choice, int rank)
{
    for (int i = 0; i < choice->count; i++)
        if (rank >= choice->ranges[i].low && rank <= choice->ranges[i].high)
            return true;
    return choice->count == 0;
}
