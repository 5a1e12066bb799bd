#include "ps/table/record.h"

#include <string.h>

size_t record_min_size(const struct table_config *config)
{
    size_t floats = config->kind == TABLE_CTR ? ctr_row_floats(config)
                                              : sparse_rule_width(&config->rule, config->dim);
    return sizeof(struct row_record) + floats * sizeof(float);
}

size_t record_max_size(const struct table_config *config)
{
    return record_min_size(config) + (config->kind == TABLE_CTR ? ctr_embedx_bytes(config) : 0);
}

static size_t value_bytes(const struct sparse_table *sparse)
{
    return sparse->rows.row_size - sizeof(struct sparse_row);
}

static bool has_embedx(const struct sparse_table *sparse, const struct row_record *record)
{
    return sparse->config->kind == TABLE_CTR && ((const struct ctr_row *)record->values)->embedx;
}

static size_t record_size(const struct sparse_table *sparse, const struct row_record *record)
{
    return sizeof *record + value_bytes(sparse) +
           (has_embedx(sparse, record) ? sparse->ctr.embedx_size : 0);
}

size_t record_pack(const struct sparse_table *sparse, const struct sparse_row *row,
                   struct row_record *record)
{
    record->key = row->key;
    memcpy(record->values, row->values, value_bytes(sparse));
    if (has_embedx(sparse, record)) {
        ((struct ctr_row *)record->values)->embedx = 1;
        memcpy((char *)record->values + value_bytes(sparse), ctr_embedx(&sparse->ctr, row),
               sparse->ctr.embedx_size);
    }
    return record_size(sparse, record);
}

static void unpack(struct sparse_table *sparse, const struct row_record *record,
                   struct sparse_row *row)
{
    memcpy(row->values, record->values, value_bytes(sparse));
    if (has_embedx(sparse, record))
        memcpy(ctr_attach_embedx(&sparse->ctr, row),
               (const char *)record->values + value_bytes(sparse), sparse->ctr.embedx_size);
}

static bool unpack_block(struct sparse_table *sparse, const struct row_record *const *records,
                         size_t count, struct error *error)
{
    struct hash_table *rows = &sparse->rows;
    bool is_ctr = sparse->config->kind == TABLE_CTR;
    if (!hash_table_reserve(rows, count) || (is_ctr && !ctr_pool_reserve(&sparse->ctr, count)))
        return fail(error, ERROR_FAILED, "there is no memory for table %d", sparse->config->id);
    for (size_t i = 0; i < count && i < PREFETCH_DISTANCE; i++)
        hash_table_prefetch(rows, records[i]->key);
    for (size_t i = 0; i < count; i++) {
        if (i + PREFETCH_DISTANCE < count)
            hash_table_prefetch(rows, records[i + PREFETCH_DISTANCE]->key);
        uint32_t number = hash_table_find(rows, records[i]->key);
        if (number == NO_ROW && rows->count >= sparse->max_rows && !(sparse->evicts && rows->count))
            return fail(error, ERROR_FAILED,
                        "table %d does not fit within the memory limit; raise it, or add servers",
                        sparse->config->id);
        if (number == NO_ROW)
            number = sparse_table_add_row(sparse, records[i]->key);
        else if (is_ctr)
            ctr_destroy(&sparse->ctr, hash_table_row(rows, number));
        unpack(sparse, records[i], hash_table_row(rows, number));
    }
    return true;
}

bool records_unpack(struct sparse_table *sparse, struct partition partition, const char *bytes,
                    size_t length, size_t *consumed, struct error *error)
{
    const struct row_record *block[LOOKUP_BLOCK];
    size_t count = 0;
    for (*consumed = 0; length - *consumed >= sizeof(struct row_record) + value_bytes(sparse);) {
        const struct row_record *record = (const struct row_record *)(bytes + *consumed);
        if (length - *consumed < record_size(sparse, record))
            break;
        *consumed += record_size(sparse, record);
        if (partition_has_key(partition, record->key))
            block[count++] = record;
        if (count == LOOKUP_BLOCK && !unpack_block(sparse, block, count, error))
            return false;
        count %= LOOKUP_BLOCK;
    }
    return unpack_block(sparse, block, count, error);
}
