/* The --rank option, which selects ranks by a list of ranges. */
#pragma once

#include "base/options.h"

extern const struct option_group rank_options;

struct rank_range {
    int low, high;
};

/* A zeroed one has every rank. */
struct rank_choice {
    struct rank_range *ranges;
    int count;
    const char *text;
};

bool rank_choice_read(const struct options *options, struct rank_choice *choice,
                      struct error *error);
bool rank_choice_has(const struct rank_choice *choice, int rank);
