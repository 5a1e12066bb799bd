#include "ps/checkpoint/manifest.h"

#include "base/buffer.h"
#include "base/files.h"
#include "base/random.h"
#include "base/text.h"
#include "ps/checkpoint/checksum.h"
#include "ps/config/settings.h"
#include "ps/config/table_fields.h"
#include "ps/wire/control_message.h"
#include "ps/wire/data_conn.h"

#include <errno.h>
#include <inttypes.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>

#define FORMAT "longboat-checkpoint"
#define DIR_PREFIX "save-"
#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyz"

enum {
    MAX_PARTS = MAX_SERVERS * MAX_SHARDS,
    DIR_DIGITS = 8,
    DIR_LETTERS = 6,
    DIR_LENGTH = sizeof DIR_PREFIX + DIR_DIGITS + DIR_LETTERS,
    LAST_NUMBER = 99999999,
};

/* The letters keep a save apart from what an earlier one with its number has left. */
const char *save_dir_name(struct arena *arena, int number)
{
    return arena_printf(arena, DIR_PREFIX "%0*d-%s", DIR_DIGITS, number,
                        random_letters(arena, DIR_LETTERS));
}

static bool starts_with_dir(const char *name)
{
    const char *digits = name + (text_starts(name, DIR_PREFIX) ? strlen(DIR_PREFIX) : 0);
    return digits != name && strspn(digits, DIGITS) == DIR_DIGITS && digits[DIR_DIGITS] == '-' &&
           strspn(digits + DIR_DIGITS + 1, LETTERS) == DIR_LETTERS;
}

int save_dir_number(const char *name)
{
    return starts_with_dir(name) && !name[DIR_LENGTH]
               ? (int)strtol(name + strlen(DIR_PREFIX), NULL, 10)
               : 0;
}

/* So that no manifest can lead outside its directory. */
static bool is_file_name(const char *name)
{
    static const char *const kinds[] = {"/table-", "/server-", "/shared-", "/rank-", NULL};
    if (!name || !starts_with_dir(name) || !text_starts_any(name + DIR_LENGTH, kinds))
        return false;
    const char *file = name + DIR_LENGTH + 1;
    return !file[strspn(file, LETTERS DIGITS "-.")];
}

static void file_fields(struct fields fields, struct saved_file *file)
{
    field_text(&fields, "name", &file->name);
    field_uint64(&fields, "bytes", &file->bytes, INT64_MAX);
    field_hex64(&fields, "checksum", &file->checksum);
    if (!fields.writing && !is_file_name(file->name))
        field_fail(&fields, "name", "a file of a save");
}

static void part_fields(struct fields fields, struct saved_part *part)
{
    int index = (int)part->partition.index;
    int total = (int)part->partition.total;
    field_int(&fields, "table", &part->table, 0, INT_MAX);
    field_int(&fields, "share", &index, 0, MAX_PARTS);
    field_int(&fields, "of", &total, 1, MAX_PARTS);
    part->partition = (struct partition){(size_t)index, (size_t)total};
    field_uint64(&fields, "rows", &part->rows, UINT32_MAX);
    field_hex64(&fields, "lineage", &part->incarnation);
    field_uint64(&fields, "epoch", &part->epoch, MAX_EPOCH);
    field_uint64(&fields, "size", &part->size, MAX_DENSE_SIZE);
    if (part->size) {
        field_double(&fields, "decayed_steps", &part->progress.decayed_steps);
        field_double(&fields, "beta1_power", &part->progress.beta1_power);
        field_double(&fields, "beta2_power", &part->progress.beta2_power);
    }
    part->file_count = field_list(&fields, "files", part->file_count, MAX_PART_FILES);
    for (int i = 0; i < part->file_count; i++)
        file_fields(field_item(&fields, "files", (size_t)i), &part->files[i]);
}

void saved_parts_fields(struct fields *fields, struct saved_part **parts, int *count)
{
    *count = field_list(fields, "parts", *count, MAX_PARTS);
    if (!fields->writing)
        *parts = arena_alloc(fields->arena, (size_t)*count, sizeof **parts);
    for (int i = 0; i < *count && fields_ok(fields); i++)
        part_fields(field_item(fields, "parts", (size_t)i), &(*parts)[i]);
}

void handovers_fields(struct fields *fields, struct saved_file **files, int *count)
{
    if (fields->writing && *count == 0)
        return;
    *count = field_list(fields, "handovers", *count, MAX_SERVERS);
    if (!fields->writing)
        *files = arena_alloc(fields->arena, (size_t)*count, sizeof **files);
    for (int i = 0; i < *count && fields_ok(fields); i++)
        file_fields(field_item(fields, "handovers", (size_t)i), &(*files)[i]);
}

static bool dense_part_is_complete(const struct saved_table *table, const struct saved_part *part)
{
    size_t count = partition_span(part->partition, part->size).count;
    size_t bytes = count * dense_record_floats(&table->config) * sizeof(float);
    return part->size == table->parts[0].size && part->rows == count &&
           part->file_count == (count > 0) && (count == 0 || part->files[0].bytes == bytes);
}

bool saved_table_is_complete(const struct saved_table *table)
{
    struct partition end = {0, 1}; /* of what is covered so far, as a fraction */
    for (int i = 0; i < table->part_count; i++) {
        const struct saved_part *part = &table->parts[i];
        if (part->partition.index >= part->partition.total ||
            part->partition.index * end.total != end.index * part->partition.total ||
            (table->config.kind == TABLE_DENSE && !dense_part_is_complete(table, part)))
            return false;
        end = (struct partition){part->partition.index + 1, part->partition.total};
    }
    return end.index == end.total;
}

static void saved_table_fields(struct fields fields, struct saved_table *table)
{
    struct fields description = field_object(&fields, "description");
    int mode = (int)table->mode;
    table_fields(&description, &table->config, 0);
    field_int(&fields, "mode", &mode, SAVE_CHECKPOINT, SAVE_END_OF_DAY);
    table->mode = (enum save_mode)mode;
    saved_parts_fields(&fields, &table->parts, &table->part_count);
    if (!fields.writing && fields_ok(&fields) && !saved_table_is_complete(table))
        error_set(fields.error, ERROR_INVALID, "%s: its parts do not make up a table",
                  fields.where);
}

static const char *const origins[] = {"unknown", "script", "automatic", "finished", "extra"};

const char *save_origin_name(enum save_origin origin)
{
    return origins[origin];
}

json_t *metadata_parse(const char *text)
{
    json_t *json = json_loads(text, JSON_ALLOW_NUL, NULL);
    if (!json) /* a seed may not fit in 63 bits */
        json = json_loads(text, JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, NULL);
    if (json_is_object(json))
        return json;
    json_decref(json);
    return NULL;
}

bool metadata_check(const char *text, struct error *error)
{
    if (strlen(text) > MAX_METADATA_BYTES)
        return fail_invalid(error,
                            "a save's metadata may have 64 KiB as JSON, and this has %zu bytes",
                            strlen(text));
    json_t *json = metadata_parse(text);
    json_decref(json);
    if (!json)
        return fail_invalid(error, "a save's metadata must be a JSON object, in UTF-8");
    return true;
}

static void origin_fields(struct fields *fields, struct manifest *manifest)
{
    if (fields->writing && manifest->origin == ORIGIN_UNKNOWN)
        return;
    manifest->origin = (enum save_origin)field_choice(fields, "origin", (int)manifest->origin,
                                                      origins, COUNT_OF(origins));
    field_hex64(fields, "job", &manifest->job);
    field_uint64(fields, "serial", &manifest->serial, INT64_MAX / 2);
    field_text(fields, "metadata", &manifest->metadata);
    handovers_fields(fields, &manifest->handovers, &manifest->handover_count);
}

void snapshot_id_fields(struct fields fields, struct snapshot_id *id)
{
    field_int64(&fields, "run", &id->run, 0, INT64_MAX / 4);
    field_int64(&fields, "step", &id->step, 0, INT64_MAX / 4);
    field_hex64(&fields, "nonce", &id->nonce);
    field_hex64(&fields, "fingerprint", &id->fingerprint);
}

static void saved_snapshot_fields(struct fields *fields, struct saved_snapshot *snapshot)
{
    snapshot_id_fields(field_object(fields, "snapshot"), &snapshot->id);
    field_int(fields, "shared_parts", &snapshot->shared_parts, 1, MAX_TRAINERS);
    field_int(fields, "world_size", &snapshot->world_size, 1, MAX_TRAINERS);
    field_int64(fields, "next_step", &snapshot->next_step, 0, INT64_MAX / 2);
    int count = snapshot->shared_parts + snapshot->world_size;
    if (field_list(fields, "files", count, 2 * MAX_TRAINERS) != count || !snapshot->shared_parts ||
        !snapshot->world_size || !snapshot->id.run)
        field_fail(fields, "files", "one for each part of a snapshot");
    if (!fields->writing)
        snapshot->files = arena_alloc(fields->arena, (size_t)count, sizeof *snapshot->files);
    for (int i = 0; i < count && fields_ok(fields); i++)
        file_fields(field_item(fields, "files", (size_t)i), &snapshot->files[i]);
}

static int version_of(bool is_state)
{
    if (is_state)
        return STATE_MANIFEST_VERSION;
    return CHECKPOINT_VERSION;
}

static void manifest_fields(struct fields *fields, struct manifest *manifest, bool is_state)
{
    field_text(fields, "format", &(const char *){is_state ? STATE_FORMAT : FORMAT});
    field_int(fields, "version", &(int){version_of(is_state)}, 1, version_of(is_state));
    field_int(fields, "number", &manifest->number, 1, LAST_NUMBER);
    field_double(fields, "time", &manifest->time);
    if (!fields->writing && manifest->number == 0)
        field_fail(fields, "number", "given");
    origin_fields(fields, manifest);
    if (is_state) {
        saved_snapshot_fields(fields, &manifest->snapshot);
        return;
    }
    manifest->table_count = field_list(fields, "tables", manifest->table_count, MAX_TABLES);
    if (!fields->writing)
        manifest->tables =
            arena_alloc(fields->arena, (size_t)manifest->table_count, sizeof *manifest->tables);
    for (int i = 0; i < manifest->table_count && fields_ok(fields); i++)
        saved_table_fields(field_item(fields, "tables", (size_t)i), &manifest->tables[i]);
}

/* The seal covers the text and not the parsed values, so it does not depend on how numbers are
 * printed. Blanks are left out, since an editor or a copy may change them. */
static uint64_t checksum_before(const char *text, const char *end)
{
    struct buffer bare = {0};
    for (size_t length; text < end; text += length + 1) {
        length = strcspn(text, " \t\r\n");
        buffer_append(&bare, text, length < (size_t)(end - text) ? length : (size_t)(end - text));
    }
    uint64_t checksum = XXH3_64bits(buffer_text(&bare), bare.length);
    buffer_free(&bare);
    return checksum;
}

const char *manifest_format(const struct manifest *manifest, struct arena *arena)
{
    struct fields fields = fields_write_json();
    struct manifest copy = *manifest;
    manifest_fields(&fields, &copy, manifest->snapshot.world_size > 0);
    char *dumped = json_dumps(fields.object, JSON_INDENT(1));
    const char *head =
        arena_printf(arena, "%.*s,\n ", (int)(strlen(dumped) - strlen("\n}")), dumped);
    free(dumped);
    json_decref(fields.object);
    return arena_printf(arena, "%s\"seal\": \"%016" PRIx64 "\"\n}\n", head,
                        checksum_before(head, head + strlen(head)));
}

static enum manifest_state report_damage(const char *name, const char *how, struct error *error)
{
    error_set(error, ERROR_FAILED, "%s is damaged: %s", name, how);
    return MANIFEST_DAMAGED;
}

static enum manifest_state manifest_from_json(struct manifest *manifest, struct arena *arena,
                                              json_t *json, const char *text, const char *name,
                                              struct error *error)
{
    struct error problem;
    bool is_state = text_equal(json_get_text(json, "format"), STATE_FORMAT);
    if (!is_state && !text_equal(json_get_text(json, "format"), FORMAT))
        return report_damage(name, "it is no manifest of Longboat's", error);
    if (json_get_int(json, "version") > version_of(is_state)) {
        error_set(error, ERROR_INVALID,
                  "%s has format version %d, and this Longboat reads up to %d; use a later release",
                  name, json_get_int(json, "version"), version_of(is_state));
        return MANIFEST_NEWER;
    }
    struct fields fields = fields_read_json(json, "the manifest", arena, &problem);
    const char *seal = strstr(text, "\"seal\"");
    field_hex64(&fields, "seal", &manifest->checksum);
    if (!seal || checksum_before(text, seal) != manifest->checksum)
        return report_damage(name, "its checksum is wrong", error);
    manifest_fields(&fields, manifest, is_state);
    return fields_ok(&fields) ? MANIFEST_GOOD : report_damage(name, problem.message, error);
}

enum manifest_state manifest_parse(struct manifest *manifest, struct arena *arena, const char *text,
                                   const char *name, struct error *error)
{
    json_error_t problem;
    *manifest = (struct manifest){0};
    text += text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0;
    json_t *json = json_loads(text, JSON_REJECT_DUPLICATES, &problem);
    enum manifest_state state =
        json ? manifest_from_json(manifest, arena, json, text, name, error)
             : report_damage(name, arena_printf(arena, "line %d: %s", problem.line, problem.text),
                             error);
    json_decref(json);
    if (state != MANIFEST_GOOD)
        *manifest = (struct manifest){0};
    return state;
}

static const char *hint_for(struct arena *arena, const char *path)
{
    struct strlist names = dir_list(arena, path);
    for (int i = names.count; i-- > 0;) {
        if (text_starts(names.items[i], "manifest-"))
            return arena_printf(arena, ", though %s is an earlier one", names.items[i]);
        if (strlen(names.items[i]) == 3 && strspn(names.items[i], DIGITS) == 3)
            return "; if it has Paddle's text layout, convert it with longboat checkpoint "
                   "from-paddle";
    }
    return "";
}

const char *manifest_dir(struct arena *arena, const char *path)
{
    struct stat status;
    const char *slash = strrchr(path, '/');
    if (!text_ends(path, ".json") || stat(path, &status) != 0 || S_ISDIR(status.st_mode))
        return path;
    return slash ? arena_strndup(arena, path, (size_t)(slash - path)) : ".";
}

enum manifest_state manifest_read(struct manifest *manifest, struct arena *arena, const char *path,
                                  struct error *error)
{
    const char *dir = manifest_dir(arena, path);
    const char *name = dir == path ? arena_printf(arena, "%s/" MANIFEST_NAME, path) : path;
    *manifest = (struct manifest){0};
    errno = 0;
    const char *text = file_read(arena, name, MAX_MANIFEST_BYTES);
    if (!text && (errno == ENOENT || errno == ENOTDIR)) {
        error_set(error, ERROR_INVALID, "there is no checkpoint at %s%s", path,
                  hint_for(arena, path));
        return MANIFEST_ABSENT;
    }
    if (!text) {
        int reason = errno;
        error_set(error, ERROR_FAILED, "cannot read %s: %s", name,
                  reason ? strerror(reason) : "it is no file of up to 256 MiB");
        return reason ? MANIFEST_UNREADABLE : MANIFEST_DAMAGED;
    }
    enum manifest_state state = manifest_parse(manifest, arena, text, name, error);
    manifest->dir = arena_strdup(arena, dir);
    return state;
}

bool manifest_check_is_of_tables(const struct manifest *manifest, struct error *error)
{
    if (!manifest->snapshot.world_size)
        return true;
    return fail_invalid(
        error, "%s holds a training state, and no tables; give the tables another directory",
        manifest->dir);
}

const char *manifest_date(const struct manifest *manifest, struct arena *arena)
{
    char date[64] = "an unknown time";
    struct tm parts;
    if (manifest->time > 0 && manifest->time < UINT32_MAX * 2.0)
        strftime(date, sizeof date, "%F %T %Z",
                 localtime_r(&(time_t){(time_t)manifest->time}, &parts));
    return arena_strdup(arena, date);
}

const struct saved_table *manifest_find(const struct manifest *manifest, int table)
{
    for (int i = 0; i < manifest->table_count; i++)
        if (manifest->tables[i].config.id == table)
            return &manifest->tables[i];
    return NULL;
}
