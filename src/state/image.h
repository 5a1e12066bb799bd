/* The image of one part of a snapshot: the same bytes in memory and on disk, laid out as a
 * safetensors file. docs/reference/formats.md has the format.
 *
 * The header depends only on the list of tensors, so it is made once for many commits. What changes
 * with each is in the trailer, which is the last tensor: the snapshot's id and the checksums. */
#pragma once

#include "state/blocks.h"
#include "state/snapshot_id.h"

#include <longboat/state.h>

#define RESERVED_PREFIX "longboat."
#define METADATA_TENSOR RESERVED_PREFIX "metadata"

enum {
    IMAGE_VERSION = 1,
    MAX_IMAGE_HEADER_BYTES = 100 * 1000 * 1000, /* as in safetensors */
    MAX_TENSOR_NAME_BYTES = 4096,
    MAX_METADATA_TEXT_BYTES = 256 * 1024 * 1024,
    MAX_TENSORS = 1000 * 1000,
};

#define MAX_IMAGE_BYTES (UINT64_C(1) << 50)

struct image_entry {
    lb_tensor tensor;
    const struct dtype *dtype;
    uint64_t bytes;
    uint64_t start; /* in the image */
    int same_as;    /* the earlier entry whose bytes it shares, or -1 */
    uint64_t checksum;
};

struct image {
    struct image_entry *entries;
    int count;
    const char *header; /* with its length in front */
    uint64_t header_bytes, header_checksum;
    uint64_t trailer_start, bytes;
};

/* Checks the tensor's name, type and shape, and fills in `dtype` and `bytes`. */
bool image_entry_init(struct image_entry *entry, const lb_tensor *tensor, struct error *error);
/* Such as "F32[3, 4]". */
const char *tensor_describe(struct arena *arena, const char *dtype, const int64_t *shape, int dims);

/* A member of a safetensors header. */
json_t *describe_for_safetensors(const char *dtype, const int64_t *shape, int dims, uint64_t start,
                                 uint64_t bytes);

/* Places the entries in their order, and makes the header. */
bool image_lay_out(struct image *image, struct arena *arena, struct error *error);
/* Makes the trailer, from the entries' checksums. */
const void *image_trailer(const struct image *image, struct arena *arena, struct snapshot_id id,
                          struct part_id part);

/* Reads `length` bytes at `at`, which are within the image. */
typedef bool image_read_function(void *context, void *to, uint64_t length, uint64_t at,
                                 struct error *error);

struct image_source {
    image_read_function *read;
    void *context;
    uint64_t bytes;
    const char *name; /* for messages */
};

/* Reads and checks the header and the trailer, and that the image is that part of that snapshot. */
bool image_read(struct image *image, struct arena *arena, const struct image_source *source,
                struct snapshot_id id, struct part_id part, struct error *error);
/* A source's `read` for an image in memory, which is its context. */
bool image_read_memory(void *context, void *to, uint64_t length, uint64_t at, struct error *error);

/* Fails for a tensor whose bytes have another checksum than its entry. */
bool image_check_tensor(const struct image_source *source, const struct image_entry *entry,
                        uint64_t checksum, struct error *error);
