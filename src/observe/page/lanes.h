/* The timeline's lanes: one for each launcher, or in a large job for all that fared alike. */
#pragma once

#include "observe/page/html.h"

/* A launcher's part in a generation. */
struct stint {
    size_t generation; /* its index */
    const json_t *part;
    bool is_to_blame;
};

struct lane {
    const json_t *launcher;
    struct stint *stints;
    size_t count;
    size_t others; /* launchers that it stands for too */
};

struct lanes {
    struct lane *items; /* by their first generation, and their rank in it */
    size_t count;
    size_t stints; /* in all of them */
};

struct lanes lanes_lay_out(const struct page *page);

/* Such as "spare, then node 2". */
const char *lane_story(const struct page *page, const struct lane *lane);
