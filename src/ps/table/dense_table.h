/* One partition of a dense table: a range of its elements, with their optimiser state. */
#pragma once

#include "ps/config/config.h"
#include "ps/rules/keys.h"
#include "ps/table/pages.h"

enum {
    /* Elements are sent and updated in chunks of this many. */
    DENSE_CHUNK = 64 * 1024
};

/* Zeroed until dense_table_init(). */
struct dense_table {
    const struct table_config *config;
    size_t size; /* of the whole table */
    struct index_span span;
    struct pages memory; /* the weights, and then each chunk's state */
    struct dense_progress progress;
    bool has_values; /* other than the zeros that it was made with */
    bool is_trained; /* by an earlier job, so initial values must not overwrite it */
};

bool dense_table_init(struct dense_table *dense, const struct table_config *config, size_t size,
                      struct partition partition, struct error *error);
void dense_table_free(struct dense_table *dense);

static inline float *dense_weights(const struct dense_table *dense)
{
    return (float *)dense->memory.start;
}

/* The length of the chunk at `offset` among `count` elements. */
static inline size_t dense_chunk_length(size_t count, size_t offset)
{
    return count - offset < DENSE_CHUNK ? count - offset : DENSE_CHUNK;
}

/* A step updates each chunk once, beginning with the first. */
void dense_update_chunk(struct dense_table *dense, size_t offset, const float *gradient);
void dense_update(struct dense_table *dense, const float *gradient);

/* An element's record is its weight and then its state. `offset` is within the partition. */
size_t dense_record_floats(const struct table_config *config);
void dense_pack(const struct dense_table *dense, size_t offset, float *record);
void dense_unpack(const struct dense_table *dense, size_t offset, const float *record);
