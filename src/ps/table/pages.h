/* Anonymous mappings for tables: zeroed, in huge pages once large, and grown with mremap(). */
#pragma once

#include <stdbool.h>
#include <stddef.h>

enum {
    HUGE_PAGE = 2 * 1024 * 1024
};

/* Zeroed, it is empty. */
struct pages {
    char *start;
    size_t size;
};

/* Makes it at least `size` bytes, which may move it. On failure it is as it was. */
bool pages_grow(struct pages *pages, size_t size);
/* The same, with a quarter to spare if possible. */
bool pages_reserve(struct pages *pages, size_t size);
/* Gives back the memory from `size` on, which then reads as zeros. */
void pages_trim(const struct pages *pages, size_t size);
void pages_free(struct pages *pages);
