#include "base/files.h"
#include "base/text.h"
#include "ps/checkpoint/save_txn.h"
#include "ps/checkpoint/saved_file.h"
#include "ps/checkpoint/snapshot.h"
#include "ps/convert/convert.h"
#include "ps/convert/paddle_line.h"
#include "ps/wire/control_message.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

enum {
    /* With room to spare for the widest row. */
    MAX_LINE_BYTES = 8 * 1024 * 1024,
    /* A sparse table gets a partition for this much text, so that no reader has to hold all of
     * it. */
    TEXT_BYTES_PER_PART = 128 * 1024 * 1024,
    MAX_PARTS = 512,
};

struct import_part {
    struct saved_file_writer *writer;
    struct buffer records;
};

struct paddle_reader {
    const struct table_config *table;
    struct saved_table *saved;
    struct import_part *outputs; /* for each of its parts */
    char *line;
    void *record;
};

static bool flush(struct import_part *part, struct error *error)
{
    size_t length = part->records.length;
    part->records.length = 0;
    return saved_file_writer_add(part->writer, part->records.data, length, error);
}

static bool import_line(struct paddle_reader *reader, const char *line, struct error *error)
{
    struct saved_table *saved = reader->saved;
    bool is_dense = reader->table->kind == TABLE_DENSE;
    size_t size = is_dense ? paddle_parse_element(reader->table, line, reader->record,
                                                  &saved->parts->progress, error)
                           : paddle_parse_row(reader->table, line, reader->record, error);
    size_t index = is_dense ? 0
                            : key_partition(((struct row_record *)reader->record)->key,
                                            (size_t)saved->part_count);
    struct import_part *part = &reader->outputs[index];
    buffer_append(&part->records, reader->record, size);
    if (++saved->parts[index].rows > MAX_DENSE_SIZE)
        return fail_invalid(error, "the table is too large");
    if (size == 0)
        return false;
    if (part->records.length >= FILE_CHUNK)
        return flush(part, error);
    return true;
}

static bool import_lines(struct paddle_reader *reader, gzFile file, const char *path,
                         struct error *error)
{
    struct error problem;
    size_t number = 1;
    for (z_off_t start = 0; gzgets(file, reader->line, MAX_LINE_BYTES);
         start = gztell(file), number++) {
        size_t length = strlen(reader->line);
        const char *line =
            reader->line +
            (text_starts(reader->line, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0);
        if ((z_off_t)length != gztell(file) - start || length == MAX_LINE_BYTES - 1)
            return fail_invalid(error, "%s, line %zu: this is no line of text of up to 8 MiB", path,
                                number);
        if (text_is_blank(line))
            continue;
        const char *first_return = strchr(line, '\r');
        if (first_return && !text_is_blank(first_return))
            return fail_invalid(
                error, "%s has lines that end with CR alone; save it with LF or CRLF", path);
        /* A row that is cut within a number, or before its embedx, would still parse. */
        if (!text_ends(line, "\n"))
            return fail_invalid(error,
                                "%s, line %zu has no line end, so the file seems to be cut short; "
                                "copy it again, or end the line if it is whole",
                                path, number);
        if (!import_line(reader, line, &problem))
            return fail(error, problem.kind, "%s, line %zu: %s", path, number, problem.message);
    }
    int code;
    const char *reason = gzerror(file, &code);
    if (code != Z_OK)
        return fail_invalid(error, "cannot read %s", reason); /* which begins with the path */
    if (number == 1 && gzdirect(file) && text_ends(path, ".gz"))
        return fail_invalid(error, "%s is cut short: even an empty gzip file has a header", path);
    return true;
}

/* zlib reads a plain file as it is. */
static bool import_file(struct paddle_reader *reader, const char *path, struct error *error)
{
    gzFile file = gzopen(path, "re");
    if (!file)
        return fail_invalid(error, "cannot read %s: %s", path, strerror(errno));
    bool ok = import_lines(reader, file, path, error);
    gzclose(file);
    return ok;
}

/* The number that a finished file's name ends with: its shard's, or for a dense table its server's.
 * Returns -1 for any other name, such as a copy's that is still being written. */
static int number_in_name(struct arena *arena, const char *name)
{
    size_t length = strlen(name) - (text_ends(name, ".gz") ? strlen(".gz") : 0);
    int number = -1;
    text_to_int(strrchr(arena_strndup(arena, name, length), '-') + 1, 0, INT32_MAX, &number);
    return number;
}

static bool list_files(const struct table_config *table, struct arena *arena, const char *dir,
                       struct strlist *paths, struct error *error)
{
    struct strlist names;
    if (!dir_read(&names, arena, dir) && errno != ENOENT)
        return fail_to_read(dir, error);
    const char **by_shard = arena_alloc(arena, (size_t)names.count, sizeof *by_shard);
    for (int i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (!text_starts(name, "part-"))
            continue;
        int number = number_in_name(arena, name);
        if (number < 0)
            return fail_invalid(error,
                                "%s/%s is not named as a finished file is; let the save or the "
                                "copy end, or remove it",
                                dir, name);
        if (table->kind == TABLE_DENSE && number != paths->count)
            return fail_invalid(error, "%s has %s where part-%03d should come", dir, name,
                                paths->count);
        if (table->kind != TABLE_DENSE && number >= table->paddle_shards)
            return fail_invalid(error, "%s has %s, and table %d has a shard_num of %d", dir, name,
                                table->id, table->paddle_shards);
        if (number < names.count) { /* or else files are missing, which is found below */
            if (by_shard[number])
                return fail_invalid(error, "%s has both %s and %s for one shard", dir,
                                    by_shard[number], name);
            by_shard[number] = name;
        }
        strlist_add(arena, paths, arena_printf(arena, "%s/%s", dir, name));
    }
    if (paths->count == 0)
        return fail_invalid(error,
                            "%s has no files named part-*, for table %d; --table converts just one",
                            dir, table->id);
    if (table->kind != TABLE_DENSE && paths->count != table->paddle_shards)
        return fail_invalid(error, "%s has %d files, and table %d has a shard_num of %d", dir,
                            paths->count, table->id, table->paddle_shards);
    return true;
}

static int count_parts(const struct table_config *table, const struct strlist *paths)
{
    off_t bytes = 0;
    for (int i = 0; table->kind != TABLE_DENSE && i < paths->count; i++) {
        struct stat status;
        bytes += stat(paths->items[i], &status) == 0 ? status.st_size : 0;
    }
    return bytes / TEXT_BYTES_PER_PART < MAX_PARTS ? (int)(bytes / TEXT_BYTES_PER_PART) + 1
                                                   : MAX_PARTS;
}

static void open_outputs(struct paddle_reader *reader, struct save_txn *txn, int count)
{
    struct arena *arena = &txn->arena;
    struct saved_table *saved = reader->saved;
    saved->part_count = count;
    saved->parts = arena_alloc(arena, (size_t)count, sizeof *saved->parts);
    reader->outputs = arena_alloc(arena, (size_t)count, sizeof *reader->outputs);
    for (int i = 0; i < count; i++) {
        struct saved_part *part = &saved->parts[i];
        /* Paddle does not save Adam's powers. Trained moments want no correction, which is a power
         * of 0. */
        *part =
            (struct saved_part){.table = saved->config.id, .partition = {(size_t)i, (size_t)count}};
        part->files[0].name = saved_file_name(arena, txn->dir, part);
        reader->outputs[i].writer = saved_file_writer_new(txn->path, part->files);
    }
}

static bool close_outputs(const struct paddle_reader *reader, bool ok, struct error *error)
{
    for (int i = 0; i < reader->saved->part_count; i++) {
        struct import_part *part = &reader->outputs[i];
        if (ok)
            ok = flush(part, error);
        ok = saved_file_writer_finish(part->writer, ok, error);
        buffer_free(&part->records);
        reader->saved->parts[i].file_count = reader->saved->parts[i].rows > 0;
    }
    return ok;
}

static bool import_table(struct saved_table *saved, const char *source, struct save_txn *txn,
                         struct error *error)
{
    const struct table_config *table = &saved->config;
    const char *dir = arena_printf(&txn->arena, "%s/%03d", source, table->id);
    struct strlist paths = {0};
    if (!list_files(table, &txn->arena, dir, &paths, error))
        return false;
    struct paddle_reader reader = {.table = table,
                                   .saved = saved,
                                   .line = xcalloc(MAX_LINE_BYTES, 1),
                                   .record = xcalloc(saved_record_size(table), 1)};
    open_outputs(&reader, txn, count_parts(table, &paths));
    bool ok = true;
    for (int i = 0; ok && i < paths.count; i++)
        ok = import_file(&reader, paths.items[i], error);
    ok = close_outputs(&reader, ok, error);
    free(reader.line);
    free(reader.record);
    uint64_t size = saved->parts->size = table->kind == TABLE_DENSE ? saved->parts->rows : 0;
    if (ok && size && table->dim && size != table->dim)
        return fail_invalid(error, "%s has %" PRIu64 " elements, and table %d has %zu", dir, size,
                            table->id, table->dim);
    return ok;
}

bool paddle_import(const struct ps_config *config, int table, const char *source,
                   const struct convert_output *output, struct error *error)
{
    struct save_txn txn;
    struct manifest manifest = {.time = clock_wall()};
    if (strstr(strrchr(path_absolute(output->arena, source), '/'), UNFINISHED_SUFFIX))
        return fail_invalid(error, "%s is what an interrupted conversion has left; convert again",
                            source);
    manifest.tables =
        arena_alloc(output->arena, (size_t)config->table_count, sizeof *manifest.tables);
    bool ok = save_txn_begin(&txn, output->temporary_dir, 0, error);
    for (int i = 0; ok && i < config->table_count; i++) {
        if (table != ALL_TABLES && table != config->tables[i].id)
            continue;
        manifest.tables[manifest.table_count].config = config->tables[i];
        ok = import_table(&manifest.tables[manifest.table_count++], source, &txn, error);
    }
    if (ok)
        ok = save_txn_commit(&txn, &manifest, 1, error);
    save_txn_close(&txn);
    return ok;
}
