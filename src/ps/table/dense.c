#include "ps/table/dense.h"

size_t dense_record_floats(const struct table_config *table)
{
    return 1 + dense_rule_state(&table->dense_rule);
}

bool dense_make(struct dense_part *part, const struct table_config *table, size_t size,
                struct share share, struct error *error)
{
    struct span span = share_span(share, size);
    struct pages memory = {0};
    if (!pages_grow(&memory, (span.count * dense_record_floats(table) + 1) * sizeof(float)))
        return fail(error, ERROR_FAILED, "there is no memory for dense table %d", table->id);
    *part = (struct dense_part){table, size, span, memory, DENSE_START};
    return true;
}

void dense_free(struct dense_part *part)
{
    pages_free(&part->memory);
    *part = (struct dense_part){0};
}

static struct dense_slice piece_at(const struct dense_part *part, size_t offset)
{
    float *weights = dense_weights(part);
    return (struct dense_slice){dense_piece_length(part->span.count, offset), weights + offset,
                                weights + part->span.count +
                                    offset * dense_rule_state(&part->table->dense_rule)};
}

void dense_update_piece(struct dense_part *part, size_t offset, const float *gradient)
{
    const struct dense_rule *rule = &part->table->dense_rule;
    if (offset == 0)
        dense_rule_advance(rule, &part->progress);
    dense_rule_update(rule, &part->progress, piece_at(part, offset), gradient);
}

void dense_update(struct dense_part *part, const float *gradient)
{
    for (size_t offset = 0; offset == 0 || offset < part->span.count; offset += DENSE_PIECE)
        dense_update_piece(part, offset, gradient + offset);
}

static float *column_of(const struct dense_part *part, size_t offset, size_t column)
{
    size_t within = offset % DENSE_PIECE;
    struct dense_slice piece = piece_at(part, offset - within);
    return (column ? piece.state + (column - 1) * piece.count : piece.weights) + within;
}

void dense_pack(const struct dense_part *part, size_t offset, float *record)
{
    for (size_t column = dense_record_floats(part->table); column-- > 0;)
        record[column] = *column_of(part, offset, column);
}

void dense_unpack(const struct dense_part *part, size_t offset, const float *record)
{
    for (size_t column = dense_record_floats(part->table); column-- > 0;)
        *column_of(part, offset, column) = record[column];
}
