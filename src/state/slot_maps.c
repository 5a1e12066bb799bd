#include "state/slot_maps.h"

#include "state/blocks.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

static void unmap(struct slot_map **link, struct cuda_copier *cuda)
{
    struct slot_map *map = *link;
    *link = map->next;
    if (map->is_pinned)
        cuda_unpin(cuda, map->memory);
    munmap(map->memory, map->bytes);
    free(map);
}

char *slot_maps_get(struct slot_map **maps, int number, int fd, uint64_t bytes,
                    struct cuda_copier *cuda, struct error *error)
{
    struct slot_map **link = maps;
    while (*link && (*link)->number != number)
        link = &(*link)->next;
    if (*link && (*link)->bytes >= bytes)
        return (*link)->memory;
    if (*link)
        unmap(link, cuda);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (memory == MAP_FAILED) {
        error_set(error, ERROR_FAILED, "cannot map the launcher's memory: %s", strerror(errno));
        return NULL;
    }
    madvise(memory, bytes, MADV_DONTFORK);
    madvise(memory, bytes, MADV_DONTDUMP);
    struct slot_map *map = xcalloc(1, sizeof *map);
    *map = (struct slot_map){.next = *maps,
                             .number = number,
                             .memory = memory,
                             .bytes = bytes,
                             .is_pinned = cuda->context && cuda_pin(cuda, memory, bytes)};
    *maps = map;
    return memory;
}

void slot_maps_populate(struct slot_map *maps)
{
    for (struct slot_map *map = maps; map; map = map->next) {
        if (!map->is_populated)
            memory_populate(map->memory, map->bytes);
        map->is_populated = true;
    }
}

void slot_maps_keep(struct slot_map **maps, const char *live, struct cuda_copier *cuda)
{
    while (*maps) {
        char item[16];
        snprintf(item, sizeof item, "(%d)", (*maps)->number);
        if (strstr(live, item))
            maps = &(*maps)->next;
        else
            unmap(maps, cuda);
    }
}
