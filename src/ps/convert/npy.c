#include "ps/convert/npy.h"

#include "ps/checkpoint/saved_file.h"
#include "ps/table/record.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    /* Room for any shape, so that it can be written last. */
    HEADER_SIZE = 128,
    MAX_COLUMNS = 12,
    SCALAR = 0,
};

/* One .npy file: a slice of each record. */
struct npy_column {
    const char *type; /* as NumPy names it; its last character is an item's size */
    size_t offset;
    size_t width; /* or SCALAR */
    const char *path;
    FILE *file;
};

struct npy_writer {
    struct arena *arena;
    const char *dir;
    const struct table_config *table;
    struct npy_column columns[MAX_COLUMNS];
    int column_count;
    size_t rows;
    char *record;
};

static void add_column(struct npy_writer *writer, const char *name, const char *type, size_t offset,
                       size_t width)
{
    writer->columns[writer->column_count++] =
        (struct npy_column){.type = type,
                            .offset = offset,
                            .width = width,
                            .path = arena_printf(writer->arena, "%s/%s.npy", writer->dir, name)};
}

/* A rule's weights and then its state, if it has any. */
static void add_rule_columns(struct npy_writer *writer, const char *weights, const char *state,
                             const struct sparse_rule *rule, size_t offset, size_t dim)
{
    size_t width = sparse_rule_width(rule, dim);
    add_column(writer, weights, "<f4", offset, dim);
    if (width > dim)
        add_column(writer, state, "<f4", offset + dim * sizeof(float), width - dim);
}

#define COUNTER(name) (sizeof(struct row_record) + offsetof(struct ctr_row, name))

static void choose_columns(struct npy_writer *writer)
{
    const struct table_config *table = writer->table;
    if (table->kind == TABLE_DENSE) {
        add_column(writer, "weights", "<f4", 0, SCALAR);
        if (dense_record_floats(table) > 1)
            add_column(writer, "state", "<f4", sizeof(float), dense_record_floats(table) - 1);
        return;
    }
    add_column(writer, "keys", "<u8", 0, SCALAR);
    if (table->kind == TABLE_SPARSE) {
        add_rule_columns(writer, "weights", "state", &table->rule, sizeof(struct row_record),
                         table->dim);
        return;
    }
    add_column(writer, "show", "<f8", COUNTER(show), SCALAR);
    add_column(writer, "click", "<f8", COUNTER(click), SCALAR);
    add_column(writer, "slot", "<f4", COUNTER(slot), SCALAR);
    add_column(writer, "delta_score", "<f4", COUNTER(delta_score), SCALAR);
    add_column(writer, "unseen_days", "<u4", COUNTER(unseen_days), SCALAR);
    add_column(writer, "has_embedx", "|b1", COUNTER(embedx), SCALAR);
    add_rule_columns(writer, "embed_w", "embed_state", &table->rule, COUNTER(embed), 1);
    add_rule_columns(writer, "embedx", "embedx_state", &table->ctr.embedx_rule,
                     record_min_size(table), table->dim);
}

static bool write_header(const struct npy_writer *writer, const struct npy_column *column)
{
    const char *width = column->width ? arena_printf(writer->arena, " %zu", column->width) : "";
    const char *description =
        arena_printf(writer->arena, "{'descr': '%s', 'fortran_order': False, 'shape': (%zu,%s)}",
                     column->type, writer->rows, width);
    static const unsigned char start[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, HEADER_SIZE - 10, 0};
    if (fseek(column->file, 0, SEEK_SET) != 0 || fwrite(start, sizeof start, 1, column->file) != 1)
        return false;
    return fprintf(column->file, "%-*s\n", (int)(HEADER_SIZE - sizeof start - 1), description) > 0;
}

static bool write_record(struct npy_writer *writer, struct error *error)
{
    for (int i = 0; i < writer->column_count; i++) {
        const struct npy_column *column = &writer->columns[i];
        size_t bytes = (size_t)(column->type[2] - '0') * (column->width ? column->width : 1);
        if (fwrite_unlocked(writer->record + column->offset, 1, bytes, column->file) != bytes)
            return fail_to_write(column->path, error);
    }
    writer->rows++;
    return true;
}

static bool write_rows(void *context, const struct sparse_table *sparse, struct error *error)
{
    struct npy_writer *writer = context;
    size_t largest = record_max_size(writer->table);
    for (uint32_t i = 0; i < sparse->rows.count; i++) {
        size_t size = record_pack(sparse, hash_table_row(&sparse->rows, i),
                                  (struct row_record *)writer->record);
        memset(writer->record + size, 0, largest - size);
        if (!write_record(writer, error))
            return false;
    }
    return true;
}

static bool write_elements(void *context, const struct dense_table *part, struct error *error)
{
    struct npy_writer *writer = context;
    for (size_t i = 0; i < part->span.count; i++) {
        dense_pack(part, i, (float *)writer->record);
        if (!write_record(writer, error))
            return false;
    }
    return true;
}

bool npy_export(const struct manifest *manifest, const struct saved_table *table,
                const struct convert_output *output, struct error *error)
{
    const struct table_config *config = &table->config;
    struct npy_writer writer = {
        .arena = output->arena,
        .dir = output_dir(output, arena_printf(output->arena, "table-%d", config->id), error),
        .table = config};
    if (!writer.dir)
        return false;
    writer.record = arena_alloc(output->arena, saved_record_size(config), 1);
    choose_columns(&writer);
    bool ok = true;
    for (int i = 0; ok && i < writer.column_count; i++) {
        struct npy_column *column = &writer.columns[i];
        column->file = fopen(column->path, "wxe");
        if (!column->file || !write_header(&writer, column))
            ok = fail_to_write(column->path, error);
    }
    struct table_visitor visitor = {
        .rows = write_rows, .elements = write_elements, .context = &writer};
    if (ok)
        ok = saved_table_visit(manifest, table, visitor, error);
    for (int i = 0; i < writer.column_count && writer.columns[i].file; i++) {
        bool is_written = write_header(&writer, &writer.columns[i]);
        if ((fclose(writer.columns[i].file) != 0 || !is_written) && ok)
            ok = fail_to_write(writer.columns[i].path, error);
    }
    return ok;
}
