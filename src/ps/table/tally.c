#include "ps/table/tally.h"

#include "ps/table/shard.h"

#include <stdlib.h>
#include <string.h>

void tally_add_rows(struct tally *tally, const uint64_t *keys, size_t count, const float *rows,
                    size_t width)
{
    buffer_append(&tally->keys, keys, count * sizeof *keys);
    buffer_append(&tally->values, rows, count * width * sizeof *rows);
    tally->is_used = true;
}

void tally_add_elements(struct tally *tally, size_t size, struct span span, const float *values)
{
    if (!tally->is_used)
        memset(buffer_extend(&tally->values, size * sizeof *values), 0, size * sizeof *values);
    float *sums = (float *)tally->values.data + span.first;
    for (size_t i = 0; i < span.count; i++)
        sums[i] += values[i];
    tally->is_used = true;
}

/* A key's first place is never before its place among the distinct ones, so this works in place. */
static bool merge_repeats(struct tally *tally, struct batch *batch,
                          const struct table_config *table)
{
    size_t width = table_push_width(table);
    uint64_t *keys = (uint64_t *)tally->keys.data;
    float *values = (float *)tally->values.data;
    if (!batch_sort(batch, keys, tally->keys.length / sizeof *keys,
                    (struct layout){1, (uint32_t[]){0, 1}}))
        return false;
    size_t distinct = batch->distinct;
    float *sum = xcalloc(width, sizeof *sum);
    for (size_t i = 0; i < distinct; i++) {
        batch_gather(batch, (struct span){i, 1}, values, width, table_unsummed_columns(table), sum);
        memcpy(values + i * width, sum, width * sizeof *sum);
        keys[i] = keys[batch->firsts[i]];
    }
    free(sum);
    tally->keys.length = distinct * sizeof *keys;
    tally->values.length = distinct * width * sizeof *values;
    return true;
}

bool tally_merge(struct tally *tally, struct batch *batch, const struct table_config *table,
                 struct error *error)
{
    size_t count;
    if (table->kind != TABLE_DENSE && !merge_repeats(tally, batch, table))
        return fail(error, ERROR_FAILED, "out of memory for the pushes to table %d", table->id);
    const float *sums = tally_values(tally, &count);
    return all_finite(sums, count) ||
           fail_invalid(error, "the pushes to table %d add up to an infinity", table->id);
}

void tally_empty(struct tally *tally)
{
    tally->keys.length = tally->values.length = 0;
    tally->is_used = false;
}

void tally_free(struct tally *tally)
{
    buffer_free(&tally->keys);
    buffer_free(&tally->values);
    tally->is_used = false;
}
