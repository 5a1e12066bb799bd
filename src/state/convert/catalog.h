/* What a save of the training state holds, over all its ranks, and whether that is intact. */
#pragma once

#include "state/image.h"

/* One file's tensor, or its piece of one. */
struct catalog_copy {
    int rank; /* 0 for a replicated one */
    uint64_t checksum;
};

struct catalog_tensor {
    lb_tensor whole; /* with the full shape, and no data */
    uint64_t bytes;
    uint64_t stored_bytes; /* in all files, and none for a tied tensor's further names */
    const char *tied_to;   /* the first name of its data, which may be its own */
    struct catalog_copy *copies;
    int copy_count;
    bool differs; /* between ranks, and none of their values stands for all */
};

struct state_catalog {
    struct catalog_tensor *tensors; /* without the reserved ones */
    int count;
};

/* It reads only the files' headers and trailers. */
bool catalog_read(struct state_catalog *catalog, struct arena *arena,
                  const struct manifest *manifest, struct error *error);

int save_file_count(const struct manifest *manifest);
/* Checks every byte of one file, and names the tensors that are damaged. */
bool save_file_verify(const struct manifest *manifest, int file, struct error *error);
