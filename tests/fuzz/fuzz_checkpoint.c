/* What checkpoints are read from: manifests, files of records, and Paddle's lines. The first byte
 * says which the rest is, and the second for which table. */
#include "tables.h"

#include "base/text.h"
#include "ps/checkpoint/checksum.h"
#include "ps/checkpoint/manifest.h"
#include "ps/convert/paddle_line.h"

#include <inttypes.h>
#include <string.h>

#define FILE_NAME "save-00000001-abcdef/table-0"

static struct table_config choose_table(unsigned choice)
{
    struct sparse_rule rule = sparse_rule_defaults(choice / 5 % SPARSE_RULE_COUNT);
    enum table_kind kind = choice % 5 < 3    ? TABLE_CTR
                           : choice % 5 == 3 ? TABLE_SPARSE
                                             : TABLE_DENSE;
    return (struct table_config){.id = 0,
                                 .kind = kind,
                                 .dim = 2,
                                 .rule = rule,
                                 .ctr = ctr_config_defaults(choice % 5 % 3, rule),
                                 .dense_rule = dense_rule_defaults(choice / 5 % DENSE_RULE_COUNT),
                                 .paddle_shards = 1};
}

static void require_sound(const struct saved_table *table, struct arena *arena)
{
    require(table->part_count > 0 && saved_table_is_complete(table));
    require_working_rows(&table->config, arena);
    for (int i = 0; i < table->part_count; i++)
        for (int j = 0; j < table->parts[i].file_count; j++) {
            const char *name = table->parts[i].files[j].name;
            require(text_starts(name, "save-") && text_starts(strrchr(name, '/'), "/table-") &&
                    strchr(name, '/') == strrchr(name, '/'));
        }
}

static bool read_manifest(struct arena *arena, const char *text)
{
    struct manifest manifest;
    struct error error;
    if (manifest_parse(&manifest, arena, text, "NAME", &error) != MANIFEST_GOOD) {
        require(text_starts(error.message, "NAME") && manifest.table_count == 0);
        return false;
    }
    for (int i = 0; i < manifest.table_count; i++)
        require_sound(&manifest.tables[i], arena);
    /* A manifest that is kept, under its number, is written anew. */
    const char *again = manifest_format(&manifest, arena);
    require(manifest_parse(&manifest, arena, again, "NAME", &error) == MANIFEST_GOOD);
    return true;
}

static const char *sealed(struct arena *arena, const char *head)
{
    char *bare = arena_strdup(arena, head);
    size_t length = 0;
    for (const char *at = head; *at; at++)
        if (!strchr(" \t\r\n", *at))
            bare[length++] = *at;
    return arena_printf(arena, "%s\"seal\":\"%016" PRIx64 "\"}", head, XXH3_64bits(bare, length));
}

/* A sound manifest, up to its seal. */
static char *manifest_head(struct arena *arena, const struct table_config *table)
{
    struct saved_part parts[2];
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        parts[i] = (struct saved_part){.table = 0,
                                       .partition = {i, 2},
                                       .rows = 1,
                                       .size = table->kind == TABLE_DENSE ? 2 : 0,
                                       .files = {{FILE_NAME, dense_record_floats(table) * 4}},
                                       .file_count = 1};
    struct saved_table saved = {.config = *table, .parts = parts, .part_count = COUNT_OF(parts)};
    const char *text =
        manifest_format(&(struct manifest){.number = 1, .tables = &saved, .table_count = 1}, arena);
    return arena_strndup(arena, text, (size_t)(strstr(text, "\"seal\"") - text));
}

/* The text takes the place of some of a manifest's lines, or of a member's value. */
static void read_spliced(struct arena *arena, const struct table_config *table, const uint8_t *how,
                         const char *text)
{
    const char *head = manifest_head(arena, table);
    const char *from = head;
    for (int i = 0; i < how[0] && strchr(from + 1, ':'); i++)
        from = strchr(from + 1, ':');
    const char *to = from + strcspn(from, ",\n");
    if (how[1] % 2)
        from = to = to + strcspn(to, "\n");
    else
        from += from != head;
    const char *spliced = arena_printf(arena, "%.*s%s%s", (int)(from - head), head, text, to);
    require(read_manifest(arena, sealed(arena, spliced)) || !text_equal(spliced, head));
}

static void read_records(struct arena *arena, const struct table_config *table, const uint8_t *data,
                         size_t size)
{
    struct sparse_table sparse;
    struct partition partition = {0, 1 + size % 2};
    size_t consumed = 0;
    char *bytes = memcpy(xcalloc(size, 1), data, size);
    struct row_record *record = arena_alloc(arena, record_max_size(table), 1);
    float *values = arena_alloc(arena, table_push_width(table), sizeof *values);
    sparse_table_init(&sparse, table, (struct table_limit){.bytes = size % 3 ? 0 : 1000});
    if (records_unpack(&sparse, partition, bytes, size, &consumed, &(struct error){0}))
        require(consumed <= size && size - consumed < record_max_size(table));
    for (uint32_t i = 0; i < sparse.rows.count; i++) {
        require(record_pack(&sparse, hash_table_row(&sparse.rows, i), record) <= consumed);
        uint64_t key = record->key;
        require(partition_has_key(partition, key) && hash_table_find(&sparse.rows, key) == i);
        require(sparse_table_make_room(&sparse, &key, 1, &(struct error){0}));
        sparse_table_push(&sparse, &key, 1, values);
    }
    sparse_table_shrink(&sparse, &(uint32_t){0}, SIZE_MAX);
    require(sparse.ctr.count <= sparse.rows.count);
    sparse_table_clear(&sparse);
    free(bytes);
}

static size_t parse_line(const struct table_config *table, const char *line, void *record,
                         struct dense_progress *progress)
{
    struct error error;
    size_t size = table->kind == TABLE_DENSE
                      ? paddle_parse_element(table, line, record, progress, &error)
                      : paddle_parse_row(table, line, record, &error);
    require(size || text_starts(error.message, "field "));
    return size;
}

static void read_line(struct arena *arena, const struct table_config *table, const char *line)
{
    struct buffer text = {0};
    struct dense_progress progress = DENSE_START;
    size_t room = table->kind == TABLE_DENSE ? dense_record_floats(table) * sizeof(float)
                                             : record_max_size(table);
    void *record = xcalloc(room, 1);
    void *copy = xcalloc(room, 1);
    size_t size = parse_line(table, line, record, &progress);
    if (size && table->kind == TABLE_DENSE)
        paddle_format_element(table, &progress, record, &text);
    else if (size)
        paddle_format_row(table, record, &text);
    require(parse_line(table, buffer_finish(&text, arena), copy, &progress) == size &&
            memcmp(record, copy, size) == 0);
    free(record);
    free(copy);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct arena arena = {0};
    if (size < 4)
        return 0;
    struct table_config table = choose_table(data[1]);
    const char *text = as_text(&arena, data + 2, size - 2);
    if (data[0] % 4 == 0)
        read_line(&arena, &table, text);
    else if (data[0] % 4 == 1 && table.kind != TABLE_DENSE)
        read_records(&arena, &table, data + 2, size - 2);
    else if (data[0] % 4 == 2)
        read_spliced(&arena, &table, data + 2, as_text(&arena, data + 4, size - 4));
    else if (!read_manifest(&arena, text))
        read_manifest(
            &arena,
            sealed(&arena, arena_printf(&arena, "{\"format\":\"longboat-checkpoint\",%s", text)));
    arena_free(&arena);
    return 0;
}
