#include "ps/checkpoint/files.h"
#include "ps/convert/paddle_dir.h"
#include "ps/convert/paddle_line.h"

#include <stdlib.h>
#include <zlib.h>

enum {
    MAX_FILES = 100000, /* that five digits can name */
    FLUSH_BYTES = 1024 * 1024,
};

struct export
{
    const char *dir;
    const struct table_config *table;
    size_t servers;
    bool compresses;
    struct buffer text;
    struct record *record;
};

/* A file gets a piece from each part of the checkpoint, and gzip files may simply be joined. */
static bool flush(struct export *export, size_t server, size_t shard, struct error *error)
{
    struct arena arena = {0};
    const char *suffix =
        export->table->kind == TABLE_DENSE ? "" : arena_printf(&arena, "-%05zu", shard);
    const char *path = arena_printf(&arena, "%s/part-%03zu%s%s", export->dir, server, suffix,
                                    export->compresses ? ".gz" : "");
    gzFile file = gzopen(path, export->compresses ? "ae1" : "aeT");
    bool ok = file && gzfwrite(buffer_text(&export->text), 1, export->text.length, file) ==
                          export->text.length;
    ok = (file && gzclose(file) == Z_OK && ok) || fail_to_write(path, error);
    export->text.length = 0;
    arena_free(&arena);
    return ok;
}

static bool flush_shard(struct export *export, size_t shard, struct error *error)
{
    size_t shards = (size_t) export->table->paddle_shards;
    return flush(export, shard / ((shards + export->servers - 1) / export->servers), shard, error);
}

static bool write_rows(void *context, const struct shard *shard, struct error *error)
{
    struct export *export = context;
    const struct rows *rows = &shard->rows;
    size_t files = (size_t) export->table->paddle_shards;
    /* A chain for each file, of row numbers + 1. */
    uint32_t *firsts = xcalloc(files + rows->count, sizeof *firsts);
    uint32_t *nexts = firsts + files;
    for (uint32_t i = rows->count; i-- > 0;) {
        uint32_t *first = &firsts[rows_at(rows, i)->key % files];
        nexts[i] = *first;
        *first = i + 1;
    }
    bool ok = true;
    for (size_t file = 0; file < files; file++) {
        for (uint32_t at = firsts[file]; ok && at; at = nexts[at - 1]) {
            record_pack(shard, rows_at(rows, at - 1), export->record);
            paddle_format_row(export->table, export->record, &export->text);
            if (export->text.length >= FLUSH_BYTES || !nexts[at - 1])
                ok = flush_shard(export, file, error);
        }
    }
    free(firsts);
    return ok;
}

static bool write_elements(void *context, const struct dense_part *part, struct error *error)
{
    struct export *export = context;
    size_t on_each = part->size / export->servers + 1;
    for (size_t i = 0; i < part->span.count; i++) {
        float *record = (float *)export->record;
        size_t element = part->span.first + i;
        dense_pack(part, i, record);
        paddle_format_element(export->table, &part->progress, record, &export->text);
        bool is_last = i + 1 == part->span.count || (element + 1) % on_each == 0;
        if ((is_last || export->text.length >= FLUSH_BYTES) &&
            !flush(export, element / on_each, 0, error))
            return false;
    }
    return true;
}

bool paddle_export(const struct manifest *manifest, const struct saved_table *table, int servers,
                   const struct output *output, struct error *error)
{
    const struct table_config *config = &table->config;
    bool is_dense = config->kind == TABLE_DENSE;
    if (!is_dense && config->paddle_shards > MAX_FILES)
        return fail_invalid(error, "table %d has a shard_num above %d", config->id, MAX_FILES);
    struct export export = {
        output_dir(output, arena_printf(output->arena, "%03d", config->id), error), config,
        (size_t)servers, config->paddle_compresses && save_is_whole(table->mode)};
    export.record = arena_alloc(output->arena, saved_record_size(config), 1);
    bool ok = export.dir != NULL;
    /* Paddle wants every file, however empty. */
    for (size_t i = 0; ok && i < (is_dense ? export.servers : (size_t)config->paddle_shards); i++)
        ok = is_dense ? flush(&export, i, 0, error) : flush_shard(&export, i, error);
    ok =
        ok && saved_table_visit(manifest, table,
                                (struct table_visitor){write_rows, write_elements, &export}, error);
    buffer_free(&export.text);
    return ok;
}
