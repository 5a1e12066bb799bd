#include "ps/convert/npy.h"

#include "ps/checkpoint/files.h"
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

/* It is cut from each record. */
struct column {
    const char *type; /* as NumPy names it; its last character is an item's size */
    size_t offset;
    size_t width; /* or SCALAR */
    const char *path;
    FILE *file;
};

struct export
{
    struct arena *arena;
    const char *dir;
    const struct table_config *table;
    struct column columns[MAX_COLUMNS];
    int column_count;
    size_t rows;
    char *record;
};

static void add_column(struct export *export, const char *name, const char *type, size_t offset,
                       size_t width)
{
    export->columns[export->column_count++] = (struct column){
        type, offset, width, arena_printf(export->arena, "%s/%s.npy", export->dir, name)};
}

/* A rule's weights and then its state, if it has any. */
static void add_rule_columns(struct export *export, const char *weights, const char *state,
                             const struct sparse_rule *rule, size_t offset, size_t dim)
{
    size_t width = sparse_rule_width(rule, dim);
    add_column(export, weights, "<f4", offset, dim);
    if (width > dim)
        add_column(export, state, "<f4", offset + dim * sizeof(float), width - dim);
}

#define COUNTER(name) (sizeof(struct record) + offsetof(struct ctr_row, name))

static void choose_columns(struct export *export)
{
    const struct table_config *table = export->table;
    if (table->kind == TABLE_DENSE) {
        add_column(export, "weights", "<f4", 0, SCALAR);
        if (dense_record_floats(table) > 1)
            add_column(export, "state", "<f4", sizeof(float), dense_record_floats(table) - 1);
        return;
    }
    add_column(export, "keys", "<u8", 0, SCALAR);
    if (table->kind == TABLE_SPARSE) {
        add_rule_columns(export, "weights", "state", &table->rule, sizeof(struct record),
                         table->dim);
        return;
    }
    add_column(export, "show", "<f8", COUNTER(show), SCALAR);
    add_column(export, "click", "<f8", COUNTER(click), SCALAR);
    add_column(export, "slot", "<f4", COUNTER(slot), SCALAR);
    add_column(export, "delta_score", "<f4", COUNTER(delta_score), SCALAR);
    add_column(export, "unseen_days", "<u4", COUNTER(unseen_days), SCALAR);
    add_column(export, "has_embedx", "|b1", COUNTER(embedx), SCALAR);
    add_rule_columns(export, "embed_w", "embed_state", &table->rule, COUNTER(embed), 1);
    add_rule_columns(export, "embedx", "embedx_state", &table->ctr.embedx_rule,
                     record_least_size(table), table->dim);
}

static bool write_header(const struct export *export, const struct column *column)
{
    const char *width = column->width ? arena_printf(export->arena, " %zu", column->width) : "";
    const char *description =
        arena_printf(export->arena, "{'descr': '%s', 'fortran_order': False, 'shape': (%zu,%s)}",
                     column->type, export->rows, width);
    static const unsigned char start[] = {0x93, 'N', 'U', 'M', 'P', 'Y', 1, 0, HEADER_SIZE - 10, 0};
    return fseek(column->file, 0, SEEK_SET) == 0 &&
           fwrite(start, sizeof start, 1, column->file) == 1 &&
           fprintf(column->file, "%-*s\n", (int)(HEADER_SIZE - sizeof start - 1), description) > 0;
}

static bool write_record(struct export *export, struct error *error)
{
    for (int i = 0; i < export->column_count; i++) {
        const struct column *column = &export->columns[i];
        size_t bytes = (size_t)(column->type[2] - '0') * (column->width ? column->width : 1);
        if (fwrite_unlocked(export->record + column->offset, 1, bytes, column->file) != bytes)
            return fail_to_write(column->path, error);
    }
    export->rows++;
    return true;
}

static bool write_rows(void *context, const struct shard *shard, struct error *error)
{
    struct export *export = context;
    size_t largest = record_largest_size(export->table);
    for (uint32_t i = 0; i < shard->rows.count; i++) {
        size_t size = record_pack(shard, rows_at(&shard->rows, i), (struct record *)export->record);
        memset(export->record + size, 0, largest - size);
        if (!write_record(export, error))
            return false;
    }
    return true;
}

static bool write_elements(void *context, const struct dense_part *part, struct error *error)
{
    struct export *export = context;
    for (size_t i = 0; i < part->span.count; i++) {
        dense_pack(part, i, (float *)export->record);
        if (!write_record(export, error))
            return false;
    }
    return true;
}

bool npy_export(const struct manifest *manifest, const struct saved_table *table,
                const struct output *output, struct error *error)
{
    const struct table_config *config = &table->config;
    struct export export = {
        output->arena,
        output_dir(output, arena_printf(output->arena, "table-%d", config->id), error), config};
    if (!export.dir)
        return false;
    export.record = arena_alloc(output->arena, saved_record_size(config), 1);
    choose_columns(&export);
    bool ok = true;
    for (int i = 0; ok && i < export.column_count; i++) {
        struct column *column = &export.columns[i];
        ok = ((column->file = fopen(column->path, "wxe")) && write_header(&export, column)) ||
             fail_to_write(column->path, error);
    }
    ok =
        ok && saved_table_visit(manifest, table,
                                (struct table_visitor){write_rows, write_elements, &export}, error);
    for (int i = 0; i < export.column_count && export.columns[i].file; i++) {
        bool is_written = write_header(&export, &export.columns[i]);
        if ((fclose(export.columns[i].file) != 0 || !is_written) && ok)
            ok = fail_to_write(export.columns[i].path, error);
    }
    return ok;
}
