#include "ps/checkpoint/saved_file.h"
#include "ps/convert/paddle_dir.h"
#include "ps/convert/paddle_line.h"

#include <stdlib.h>
#include <zlib.h>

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

static bool write_rows(void *context, const struct sparse_table *sparse, struct error *error)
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

static bool write_elements(void *context, const struct dense_table *part, struct error *error)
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
        .rows = write_rows, .elements = write_elements, .context = &writer};
    if (ok)
        ok = saved_table_visit(manifest, table, visitor, error);
    buffer_free(&writer.text);
    return ok;
}
