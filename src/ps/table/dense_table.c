#include "ps/table/dense_table.h"

size_t dense_record_floats(const struct table_config *config)
{
    return 1 + dense_rule_state(&config->dense_rule);
}

bool dense_table_init(struct dense_table *dense, const struct table_config *config, size_t size,
                      struct partition partition, struct error *error)
{
    struct index_span span = partition_span(partition, size);
    struct pages memory = {0};
    if (!pages_grow(&memory, (span.count * dense_record_floats(config) + 1) * sizeof(float)))
        return fail(error, ERROR_FAILED, "there is no memory for dense table %d", config->id);
    *dense = (struct dense_table){
        .config = config, .size = size, .span = span, .memory = memory, .progress = DENSE_START};
    return true;
}

void dense_table_free(struct dense_table *dense)
{
    pages_free(&dense->memory);
    *dense = (struct dense_table){0};
}

static struct dense_slice chunk_at(const struct dense_table *dense, size_t offset)
{
    float *weights = dense_weights(dense);
    return (struct dense_slice){.count = dense_chunk_length(dense->span.count, offset),
                                .weights = weights + offset,
                                .state = weights + dense->span.count +
                                         offset * dense_rule_state(&dense->config->dense_rule)};
}

void dense_update_chunk(struct dense_table *dense, size_t offset, const float *gradient)
{
    const struct dense_rule *rule = &dense->config->dense_rule;
    if (offset == 0)
        dense_rule_advance(rule, &dense->progress);
    dense_rule_update(rule, &dense->progress, chunk_at(dense, offset), gradient);
}

void dense_update(struct dense_table *dense, const float *gradient)
{
    for (size_t offset = 0; offset == 0 || offset < dense->span.count; offset += DENSE_CHUNK)
        dense_update_chunk(dense, offset, gradient + offset);
}

static float *column_of(const struct dense_table *dense, size_t offset, size_t column)
{
    size_t within = offset % DENSE_CHUNK;
    struct dense_slice chunk = chunk_at(dense, offset - within);
    return (column ? chunk.state + (column - 1) * chunk.count : chunk.weights) + within;
}

void dense_pack(const struct dense_table *dense, size_t offset, float *record)
{
    for (size_t column = dense_record_floats(dense->config); column-- > 0;)
        record[column] = *column_of(dense, offset, column);
}

void dense_unpack(const struct dense_table *dense, size_t offset, const float *record)
{
    for (size_t column = dense_record_floats(dense->config); column-- > 0;)
        *column_of(dense, offset, column) = record[column];
}
