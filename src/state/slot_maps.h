/* A worker's mappings of its launcher's slots. They last from one snapshot to the next, since
 * mapping a slot costs about as much as filling it. */
#pragma once

#include "state/cuda.h"

#include <stdint.h>

struct slot_map {
    struct slot_map *next;
    int number;
    char *memory;
    uint64_t bytes;
    bool is_pinned, is_populated;
};

/* Returns the slot's memory, or NULL. `cuda` has a context if GPUs will write to it. */
char *slot_maps_get(struct slot_map **maps, int number, int fd, uint64_t bytes,
                    struct cuda_copier *cuda, struct error *error);
/* Gives the new ones their pages. */
void slot_maps_populate(struct slot_map *maps);
/* Unmaps all but the slots in `live`, which is a list such as "(3)(7)". */
void slot_maps_keep(struct slot_map **maps, const char *live, struct cuda_copier *cuda);
