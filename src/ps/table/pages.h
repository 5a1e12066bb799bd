/* Memory for tables: zeroed, in huge pages once it is large, and grown without copying. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum {
    HUGE_PAGE = 2 * 1024 * 1024
};

/* Zeroed for none. */
struct pages {
    char *start;
    size_t size;
};

/* Makes it at least `size` bytes, which may move it. On failure it is as it was. */
bool pages_grow(struct pages *pages, size_t size);
/* The same, with room to spare if that can be had. */
bool pages_reserve(struct pages *pages, size_t size);
/* Gives back the memory from `size` on, which then reads as zeros. */
void pages_trim(const struct pages *pages, size_t size);
void pages_free(struct pages *pages);
