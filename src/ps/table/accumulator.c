#include "ps/table/accumulator.h"

#include "ps/table/sparse_table.h"

#include <stdlib.h>
#include <string.h>

void accumulator_add_rows(struct accumulator *accumulator, const uint64_t *keys, size_t count,
                          const float *rows, size_t width)
{
    buffer_append(&accumulator->keys, keys, count * sizeof *keys);
    buffer_append(&accumulator->values, rows, count * width * sizeof *rows);
    accumulator->is_used = true;
}

void accumulator_add_elements(struct accumulator *accumulator, size_t size, struct index_span span,
                              const float *values)
{
    if (!accumulator->is_used)
        memset(buffer_extend(&accumulator->values, size * sizeof *values), 0,
               size * sizeof *values);
    float *sums = (float *)accumulator->values.data + span.first;
    for (size_t i = 0; i < span.count; i++)
        sums[i] += values[i];
    accumulator->is_used = true;
}

/* In place, since a key's first index is never below its index among the distinct keys. */
static bool merge_repeats(struct accumulator *accumulator, struct key_batch *batch,
                          const struct table_config *table)
{
    size_t width = table_push_width(table);
    uint64_t *keys = (uint64_t *)accumulator->keys.data;
    float *values = (float *)accumulator->values.data;
    if (!key_batch_sort(batch, keys, accumulator->keys.length / sizeof *keys,
                        (struct shard_map){.servers = 1, .first_shard = (uint32_t[]){0, 1}}))
        return false;
    size_t distinct = batch->distinct;
    float *sum = xcalloc(width, sizeof *sum);
    for (size_t i = 0; i < distinct; i++) {
        key_batch_gather(batch, (struct index_span){i, 1}, values, width,
                         table_unsummed_columns(table), sum);
        memcpy(values + i * width, sum, width * sizeof *sum);
        keys[i] = keys[batch->firsts[i]];
    }
    free(sum);
    accumulator->keys.length = distinct * sizeof *keys;
    accumulator->values.length = distinct * width * sizeof *values;
    return true;
}

bool accumulator_merge(struct accumulator *accumulator, struct key_batch *batch,
                       const struct table_config *table, struct error *error)
{
    size_t count;
    if (table->kind != TABLE_DENSE && !merge_repeats(accumulator, batch, table))
        return fail(error, ERROR_FAILED, "out of memory for the pushes to table %d", table->id);
    const float *sums = accumulator_values(accumulator, &count);
    if (!all_finite(sums, count))
        return fail_invalid(error, "the pushes to table %d add up to an infinity", table->id);
    return true;
}

void accumulator_reset(struct accumulator *accumulator)
{
    accumulator->keys.length = accumulator->values.length = 0;
    accumulator->is_used = false;
}

void accumulator_free(struct accumulator *accumulator)
{
    buffer_free(&accumulator->keys);
    buffer_free(&accumulator->values);
    accumulator->is_used = false;
}
