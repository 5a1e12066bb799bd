#include "base/files.h"
#include "base/random.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/checkpoint/snapshot.h"
#include "ps/convert/convert.h"
#include "ps/convert/paddle_line.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

bool output_begin(struct convert_output *output, struct arena *arena, const char *path,
                  struct error *error)
{
    path = path_absolute(arena, path);
    *output =
        (struct convert_output){.arena = arena,
                                .path = path,
                                .temporary_dir = arena_printf(arena, "%s" UNFINISHED_SUFFIX "%s",
                                                              path, random_letters(arena, 6))};
    struct strlist names;
    bool is_listed = dir_read(&names, arena, path);
    if (is_listed ? names.count > 0 : errno == ENOTDIR)
        return fail_invalid(error, "%s is there already; name a new directory", path);
    if (!is_listed && errno != ENOENT)
        return fail_to_read(path, error);
    if (!dir_make(output->temporary_dir, 0777))
        return fail_to_write(path, error);
    return true;
}

bool output_end(const struct convert_output *output, bool ok, struct error *error)
{
    if (ok && rename(output->temporary_dir, output->path) != 0)
        ok = fail_to_write(output->path, error);
    if (!ok)
        dir_remove(output->temporary_dir);
    return ok;
}

/* Makes a directory within the temporary one. NULL on failure. */
static const char *output_dir(const struct convert_output *output, const char *name,
                              struct error *error)
{
    const char *path = arena_printf(output->arena, "%s/%s", output->temporary_dir, name);
    if (dir_make(path, 0777))
        return path;
    fail_to_write(path, error);
    return NULL;
}

size_t saved_record_size(const struct table_config *table)
{
    return table->kind == TABLE_DENSE ? dense_record_floats(table) * sizeof(float)
                                      : record_max_size(table);
}

struct table_visitor {
    bool (*rows)(void *context, const struct sparse_table *sparse, struct error *error);
    bool (*elements)(void *context, const struct dense_table *part, struct error *error);
    void *context;
};

static bool visit_part(const struct manifest *manifest, const struct saved_table *table,
                       struct partition partition, struct table_visitor visitor,
                       struct error *error)
{
    bool ok;
    if (table->config.kind == TABLE_DENSE) {
        struct dense_table part = {0};
        ok = restore_elements(manifest, table, &table->config, partition, &part, error);
        if (ok && part.size)
            ok = visitor.elements(visitor.context, &part, error);
        dense_table_free(&part);
    } else {
        struct sparse_table sparse;
        sparse_table_init(&sparse, &table->config, (struct table_limit){0});
        ok = restore_rows(manifest, table, partition, &sparse, error);
        if (ok)
            ok = visitor.rows(visitor.context, &sparse, error);
        sparse_table_clear(&sparse);
    }
    return ok;
}

static bool saved_table_visit(const struct manifest *manifest, const struct saved_table *table,
                              struct table_visitor visitor, struct error *error)
{
    for (int i = 0; i < table->part_count; i++)
        if (!visit_part(manifest, table, table->parts[i].partition, visitor, error))
            return false;
    return true;
}

/* ---- NumPy ---- */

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

static bool npy_write_rows(void *context, const struct sparse_table *sparse, struct error *error)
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

static bool npy_write_elements(void *context, const struct dense_table *part, struct error *error)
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
        .rows = npy_write_rows, .elements = npy_write_elements, .context = &writer};
    if (ok)
        ok = saved_table_visit(manifest, table, visitor, error);
    for (int i = 0; i < writer.column_count && writer.columns[i].file; i++) {
        bool is_written = write_header(&writer, &writer.columns[i]);
        if ((fclose(writer.columns[i].file) != 0 || !is_written) && ok)
            ok = fail_to_write(writer.columns[i].path, error);
    }
    return ok;
}

/* ---- Paddle's text layout ---- */

enum {
    MAX_FILES = 100000, /* that five digits can name */
    FLUSH_BYTES = 1024 * 1024,
};

struct paddle_writer {
    const char *dir;
    const struct table_config *table;
    size_t servers;
    bool compresses;
    struct buffer text;
    struct row_record *record;
};

/* A file gets a piece from each part of the checkpoint, and gzip files may simply be joined. */
static bool flush(struct paddle_writer *writer, size_t server, size_t paddle_shard,
                  struct error *error)
{
    struct arena arena = {0};
    const char *suffix =
        writer->table->kind == TABLE_DENSE ? "" : arena_printf(&arena, "-%05zu", paddle_shard);
    const char *path = arena_printf(&arena, "%s/part-%03zu%s%s", writer->dir, server, suffix,
                                    writer->compresses ? ".gz" : "");
    gzFile file = gzopen(path, writer->compresses ? "ae1" : "aeT");
    size_t length = writer->text.length;
    bool ok = file && gzfwrite(buffer_text(&writer->text), 1, length, file) == length;
    if (!file || gzclose(file) != Z_OK || !ok)
        ok = fail_to_write(path, error);
    writer->text.length = 0;
    arena_free(&arena);
    return ok;
}

static bool flush_shard(struct paddle_writer *writer, size_t paddle_shard, struct error *error)
{
    size_t shards = (size_t)writer->table->paddle_shards;
    return flush(writer, paddle_shard / ((shards + writer->servers - 1) / writer->servers),
                 paddle_shard, error);
}

static bool paddle_write_rows(void *context, const struct sparse_table *sparse, struct error *error)
{
    struct paddle_writer *writer = context;
    const struct hash_table *rows = &sparse->rows;
    size_t files = (size_t)writer->table->paddle_shards;
    /* A chain for each file, of row numbers + 1. */
    uint32_t *firsts = xcalloc(files + rows->count, sizeof *firsts);
    uint32_t *nexts = firsts + files;
    for (uint32_t i = rows->count; i-- > 0;) {
        uint32_t *first = &firsts[hash_table_row(rows, i)->key % files];
        nexts[i] = *first;
        *first = i + 1;
    }
    bool ok = true;
    for (size_t file = 0; file < files; file++) {
        for (uint32_t at = firsts[file]; ok && at; at = nexts[at - 1]) {
            record_pack(sparse, hash_table_row(rows, at - 1), writer->record);
            paddle_format_row(writer->table, writer->record, &writer->text);
            if (writer->text.length >= FLUSH_BYTES || !nexts[at - 1])
                ok = flush_shard(writer, file, error);
        }
    }
    free(firsts);
    return ok;
}

static bool paddle_write_elements(void *context, const struct dense_table *part,
                                  struct error *error)
{
    struct paddle_writer *writer = context;
    size_t per_server = part->size / writer->servers + 1;
    for (size_t i = 0; i < part->span.count; i++) {
        float *record = (float *)writer->record;
        size_t element = part->span.first + i;
        dense_pack(part, i, record);
        paddle_format_element(writer->table, &part->progress, record, &writer->text);
        bool is_last = i + 1 == part->span.count || (element + 1) % per_server == 0;
        if ((is_last || writer->text.length >= FLUSH_BYTES) &&
            !flush(writer, element / per_server, 0, error))
            return false;
    }
    return true;
}

bool paddle_export(const struct manifest *manifest, const struct saved_table *table, int servers,
                   const struct convert_output *output, struct error *error)
{
    const struct table_config *config = &table->config;
    bool is_dense = config->kind == TABLE_DENSE;
    if (!is_dense && config->paddle_shards > MAX_FILES)
        return fail_invalid(error, "table %d has a shard_num above %d", config->id, MAX_FILES);
    struct paddle_writer writer = {
        .dir = output_dir(output, arena_printf(output->arena, "%03d", config->id), error),
        .table = config,
        .servers = (size_t)servers,
        .compresses = config->paddle_compresses && save_is_whole(table->mode)};
    writer.record = arena_alloc(output->arena, saved_record_size(config), 1);
    bool ok = writer.dir != NULL;
    /* Paddle wants every file, however empty. */
    for (size_t i = 0; ok && i < (is_dense ? writer.servers : (size_t)config->paddle_shards); i++)
        ok = is_dense ? flush(&writer, i, 0, error) : flush_shard(&writer, i, error);
    struct table_visitor visitor = {
        .rows = paddle_write_rows, .elements = paddle_write_elements, .context = &writer};
    if (ok)
        ok = saved_table_visit(manifest, table, visitor, error);
    buffer_free(&writer.text);
    return ok;
}
