/* Opens a snapshot's reader on a save in a checkpoint directory. */
#pragma once

#include "state/reader.h"

/* Start it zeroed, but for the manifest. */
struct saved_parts {
    const struct manifest *manifest;
    struct arena arena;
    struct image_file **files;
    int count;
};

/* For a reader that is `rank` of `world_size`. */
struct reader_setup saved_parts_setup(struct saved_parts *parts, int rank, int world_size);
void saved_parts_close(struct saved_parts *parts);
