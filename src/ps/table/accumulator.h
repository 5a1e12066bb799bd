/* Accumulates the gradients that are pushed to one table, until the end of a step. */
#pragma once

#include "base/buffer.h"
#include "ps/config/config.h"
#include "ps/table/key_batch.h"

/* Start it zeroed. Its memory is reused from step to step. */
struct accumulator {
    struct buffer keys;   /* in the order of the pushes, with duplicates */
    struct buffer values; /* for each of those, or the sums for a dense table's elements */
    bool is_used;
};

void accumulator_add_rows(struct accumulator *accumulator, const uint64_t *keys, size_t count,
                          const float *rows, size_t width);
/* Adds to `span` of the `size` elements. */
void accumulator_add_elements(struct accumulator *accumulator, size_t size, struct index_span span,
                              const float *values);
/* Sums the rows of each repeated key, in their order, and fails if a sum is infinite. `batch` is
 * scratch memory. */
bool accumulator_merge(struct accumulator *accumulator, struct key_batch *batch,
                       const struct table_config *table, struct error *error);
void accumulator_reset(struct accumulator *accumulator);
void accumulator_free(struct accumulator *accumulator);

static inline const uint64_t *accumulator_keys(const struct accumulator *accumulator, size_t *count)
{
    *count = accumulator->keys.length / sizeof(uint64_t);
    return (const uint64_t *)accumulator->keys.data;
}

static inline float *accumulator_values(const struct accumulator *accumulator, size_t *count)
{
    *count = accumulator->values.length / sizeof(float);
    return (float *)accumulator->values.data;
}
