#include "ps/table/record.h"

#include <string.h>

size_t record_least_size(const struct table_config *table)
{
    size_t floats = table->kind == TABLE_CTR ? ctr_row_floats(table)
                                             : sparse_rule_width(&table->rule, table->dim);
    return sizeof(struct record) + floats * sizeof(float);
}

size_t record_largest_size(const struct table_config *table)
{
    return record_least_size(table) + (table->kind == TABLE_CTR ? ctr_embedx_bytes(table) : 0);
}

static size_t value_bytes(const struct shard *shard)
{
    return shard->rows.row_size - sizeof(struct row);
}

static bool has_embedx(const struct shard *shard, const struct record *record)
{
    return shard->table->kind == TABLE_CTR && ((const struct ctr_row *)record->values)->embedx;
}

static size_t size_of(const struct shard *shard, const struct record *record)
{
    return sizeof *record + value_bytes(shard) +
           (has_embedx(shard, record) ? shard->ctr.embedx_size : 0);
}

size_t record_pack(const struct shard *shard, const struct row *row, struct record *record)
{
    record->key = row->key;
    memcpy(record->values, row->values, value_bytes(shard));
    if (has_embedx(shard, record)) {
        ((struct ctr_row *)record->values)->embedx = 1;
        memcpy((char *)record->values + value_bytes(shard), ctr_embedx(&shard->ctr, row),
               shard->ctr.embedx_size);
    }
    return size_of(shard, record);
}

static void unpack(struct shard *shard, const struct record *record, struct row *row)
{
    memcpy(row->values, record->values, value_bytes(shard));
    if (has_embedx(shard, record))
        memcpy(ctr_attach_embedx(&shard->ctr, row),
               (const char *)record->values + value_bytes(shard), shard->ctr.embedx_size);
}

static bool unpack_batch(struct shard *shard, const struct record *const *records, size_t count,
                         struct error *error)
{
    struct rows *rows = &shard->rows;
    bool is_ctr = shard->table->kind == TABLE_CTR;
    if (!rows_reserve(rows, count) || (is_ctr && !ctr_store_reserve(&shard->ctr, count)))
        return fail(error, ERROR_FAILED, "there is no memory for table %d", shard->table->id);
    for (size_t i = 0; i < count && i < ROWS_LEAD; i++)
        rows_expect(rows, records[i]->key);
    for (size_t i = 0; i < count; i++) {
        if (i + ROWS_LEAD < count)
            rows_expect(rows, records[i + ROWS_LEAD]->key);
        uint32_t number = rows_find(rows, records[i]->key);
        if (number == NO_ROW && rows->count >= shard->most_rows && !(shard->evicts && rows->count))
            return fail(error, ERROR_FAILED,
                        "table %d does not fit within the memory limit; raise it, or add servers",
                        shard->table->id);
        if (number == NO_ROW)
            number = shard_take_row(shard, records[i]->key);
        else if (is_ctr)
            ctr_destroy(&shard->ctr, rows_at(rows, number));
        unpack(shard, records[i], rows_at(rows, number));
    }
    return true;
}

bool records_unpack(struct shard *shard, struct share share, const char *bytes, size_t length,
                    size_t *taken, struct error *error)
{
    const struct record *batch[SEARCH_RUN];
    size_t count = 0;
    for (*taken = 0; length - *taken >= sizeof(struct record) + value_bytes(shard);) {
        const struct record *record = (const struct record *)(bytes + *taken);
        if (length - *taken < size_of(shard, record))
            break;
        *taken += size_of(shard, record);
        if (share_has_key(share, record->key))
            batch[count++] = record;
        if (count == SEARCH_RUN && !unpack_batch(shard, batch, count, error))
            return false;
        count %= SEARCH_RUN;
    }
    return unpack_batch(shard, batch, count, error);
}
