#include "ps/table/pages.h"

#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

static size_t round_up(size_t size, size_t unit)
{
    return (size + unit - 1) / unit * unit;
}

/* A model may have hundreds of small tables, and a huge page each would be mostly empty. */
static size_t page_size_for(size_t size)
{
    return size >= HUGE_PAGE ? HUGE_PAGE : (size_t)sysconf(_SC_PAGESIZE);
}

static char *map_aligned(size_t size, size_t unit)
{
    char *mapped =
        mmap(NULL, size + unit, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED)
        return NULL;
    size_t before = round_up((uintptr_t)mapped, unit) - (uintptr_t)mapped;
    if (before > 0)
        munmap(mapped, before);
    munmap(mapped + before + size, unit - before);
    return mapped + before;
}

bool pages_grow(struct pages *pages, size_t size)
{
    if (size <= pages->size)
        return true;
    size_t unit = page_size_for(size);
    size = round_up(size, page_size_for(0));
    char *start = map_aligned(size, unit);
    if (!start)
        return false;
    /* This moves page tables, and not what the pages hold. */
    if (pages->start && mremap(pages->start, pages->size, size, MREMAP_MAYMOVE | MREMAP_FIXED,
                               start) == MAP_FAILED) {
        munmap(start, size);
        return false;
    }
    if (unit == HUGE_PAGE)
        madvise(start, size, MADV_HUGEPAGE);
    *pages = (struct pages){start, size};
    return true;
}

/* Untouched pages cost nothing, but strict overcommit counts them, so the spare may be refused. */
bool pages_reserve(struct pages *pages, size_t size)
{
    if (size <= pages->size || pages_grow(pages, round_up(size + size / 4, page_size_for(size))))
        return true;
    return pages_grow(pages, size);
}

void pages_trim(const struct pages *pages, size_t size)
{
    size = round_up(size, page_size_for(pages->size));
    if (size < pages->size)
        madvise(pages->start + size, pages->size - size, MADV_DONTNEED);
}

void pages_free(struct pages *pages)
{
    if (pages->start)
        munmap(pages->start, pages->size);
    *pages = (struct pages){0};
}
