#include "config/config.h"

#include "base/api_status.h"
#include "base/fields.h"
#include "base/file_tree.h"
#include "base/files.h"
#include "base/text.h"

#include <errno.h>
#include <limits.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    VERSION = 1,
    MAX_FILE_MIB = 64,
};

#define NOT_RESOLVED "%s is not a configuration that `longboat submit` has resolved"

struct lb_config {
    const json_t *values;
    const char *prefix; /* of its names in config.yaml, for messages */
    struct config_json *file;
};

struct config_json {
    struct arena arena;
    json_t *json;
    struct lb_config whole, runner, *phases;
    int phase_count;
    bool splits_data;
};

static struct lb_config section_of(struct config_json *file, const json_t *values, const char *kind)
{
    const char *name = json_get_text(values, "name");
    return (struct lb_config){
        .values = values, .prefix = arena_printf(&file->arena, "%s.%s.", kind, name), .file = file};
}

/* Unknown members are ignored, so that a version can gain some. */
static bool read_sections(struct config_json *file, const char *path, struct error *error)
{
    const char *where = arena_printf(&file->arena, NOT_RESOLVED, path);
    struct fields fields = fields_read_json(file->json, where, &file->arena, error);
    int64_t version = 0;
    field_require(&fields, "version");
    field_int64(&fields, "version", &version, 1, INT64_MAX);
    if (version > VERSION)
        return fail_invalid(
            error,
            "%s has version %lld, and the library of Longboat " LONGBOAT_VERSION
            " reads version %d; give this program the Longboat that submitted the job",
            path, (long long)version, VERSION);
    static const char *const required[] = {"values", "runner", "phases", "splits_data"};
    for (size_t i = 0; i < COUNT_OF(required); i++)
        field_require(&fields, required[i]);
    field_bool(&fields, "splits_data", &file->splits_data);
    file->whole = (struct lb_config){
        .values = field_object(&fields, "values").object, .prefix = "", .file = file};
    file->runner = section_of(file, field_object(&fields, "runner").object, "runner");
    file->phase_count = field_list(&fields, "phases", 0, INT_MAX);
    file->phases = arena_alloc(&file->arena, (size_t)file->phase_count, sizeof *file->phases);
    for (int i = 0; i < file->phase_count; i++)
        file->phases[i] =
            section_of(file, field_item(&fields, "phases", (size_t)i).object, "phase");
    return fields_ok(&fields);
}

static void config_json_free(struct config_json *file)
{
    json_decref(file->json);
    arena_free(&file->arena);
    free(file);
}

bool config_json_parse(lb_config **config, const char *text, const char *path, struct error *error)
{
    json_error_t problem;
    json_t *json = json_loads(
        text + (text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0), 0, &problem);
    if (!json)
        return fail_invalid(error, NOT_RESOLVED ": line %d is not JSON", path, problem.line);
    struct config_json *file = xcalloc(1, sizeof *file);
    file->json = json;
    if (!read_sections(file, path, error)) {
        config_json_free(file);
        return false;
    }
    *config = &file->whole;
    return true;
}

static bool config_json_read(lb_config **config, const char *path, struct error *error)
{
    if (text_is_blank(path))
        return fail_invalid(error, "LONGBOAT_CONFIG is not set; start this program with "
                                   "`longboat submit -m config.yaml`");
    struct arena arena = {0};
    errno = 0;
    const char *text = file_read(&arena, path, (size_t)MAX_FILE_MIB << 20);
    bool ok = false;
    if (text)
        ok = config_json_parse(config, text, path, error);
    else if (errno)
        error_set(error, ERROR_INVALID, "cannot read %s: %s", path, strerror(errno));
    else
        error_set(error, ERROR_INVALID, "%s is not a file of up to %d MiB", path, MAX_FILE_MIB);
    arena_free(&arena);
    return ok;
}

lb_status lb_config_open(lb_config **config, const char *path)
{
    struct error error;
    *config = NULL;
    return api_status(config_json_read(config, path ? path : getenv("LONGBOAT_CONFIG"), &error),
                      &error);
}

void lb_config_close(lb_config *config)
{
    if (config)
        config_json_free(config->file);
}

const lb_config *lb_config_runner(const lb_config *config)
{
    return &config->file->runner;
}

const lb_config *lb_config_phase(const lb_config *config, int index)
{
    const struct config_json *file = config->file;
    return index >= 0 && index < file->phase_count ? &file->phases[index] : NULL;
}

void lb_free(void *memory)
{
    free(memory);
}

/* Values by dotted name */

/* The map in `map` that the start of `*name` stands for, or NULL. Moves `*name` past it. */
static const json_t *enter(const json_t *map, const char **name)
{
    char *head = xstrdup(*name);
    const json_t *inner = NULL;
    for (char *dot = strchr(head, '.'); dot && !inner; dot = strchr(dot + 1, '.')) {
        *dot = '\0';
        const json_t *member = json_object_get(map, head);
        *dot = '.';
        if (json_is_object(member)) {
            inner = member;
            *name += dot + 1 - head;
        }
    }
    free(head);
    return inner;
}

/* The top level is flat and sections are nested. In both, a key may itself contain dots. */
static const json_t *find(const lb_config *config, const char *name)
{
    const json_t *value = NULL;
    for (const json_t *map = config ? config->values : NULL; map; map = enter(map, &name)) {
        value = json_object_get(map, name);
        if (value)
            break;
    }
    return json_is_null(value) ? NULL : value;
}

static const char *kind_of(const json_t *value)
{
    return json_is_string(value)    ? "text"
           : json_is_integer(value) ? "a whole number"
           : json_is_real(value)    ? "a decimal number"
           : json_is_boolean(value) ? "true or false"
           : json_is_array(value)   ? "a list"
                                    : "a map";
}

/* A missing value is no error. Unlike field_fail(), this does not show the value, which may be a
 * secret. */
static lb_status missing_or_wrong_type(const lb_config *config, const char *name,
                                       const json_t *found, const char *expected)
{
    if (!found)
        return LB_OK;
    struct error error;
    error_set(&error, ERROR_INVALID, "in the configuration, %s%s must be %s, not %s",
              config->prefix, name, expected, kind_of(found));
    return api_status(false, &error);
}

lb_status lb_config_text(const lb_config *config, const char *name, const char **value)
{
    const json_t *found = find(config, name);
    if (!json_is_string(found))
        return missing_or_wrong_type(config, name, found, "text");
    *value = json_string_value(found);
    return LB_OK;
}

lb_status lb_config_integer(const lb_config *config, const char *name, int64_t *value)
{
    const json_t *found = find(config, name);
    if (!json_is_integer(found))
        return missing_or_wrong_type(config, name, found, "a whole number");
    *value = json_integer_value(found);
    return LB_OK;
}

/* The program may have set a locale with a decimal comma. */
static bool parse_number(const char *text, double *number)
{
    locale_t c_locale = newlocale(LC_NUMERIC_MASK, "C", NULL);
    char *end = NULL;
    double read = c_locale ? strtod_l(text, &end, c_locale) : 0;
    if (c_locale)
        freelocale(c_locale);
    if (!end || end == text || !text_is_blank(end) || strpbrk(text, "xX("))
        return false;
    *number = read;
    return true;
}

lb_status lb_config_number(const lb_config *config, const char *name, double *value)
{
    const json_t *found = find(config, name);
    if (json_is_number(found))
        *value = json_number_value(found);
    else if (!json_is_string(found) || !parse_number(json_string_value(found), value))
        return missing_or_wrong_type(config, name, found, "a number");
    return LB_OK;
}

lb_status lb_config_boolean(const lb_config *config, const char *name, int *value)
{
    const json_t *found = find(config, name);
    if (!json_is_boolean(found))
        return missing_or_wrong_type(config, name, found, "true or false");
    *value = json_is_true(found);
    return LB_OK;
}

char *lb_config_json(const lb_config *config, const char *name)
{
    const json_t *found = name || !config ? find(config, name) : config->values;
    if (!found)
        return NULL;
    /* jansson marks what it is dumping in some releases, which other threads would trip over. */
    json_t *copy = json_deep_copy(found);
    char *text = json_dumps(copy, JSON_COMPACT | JSON_ENCODE_ANY);
    json_decref(copy);
    return text;
}

/* This process's part of the data files */

struct data_split {
    int part, parts;
};

/* The array and its strings in one allocation. */
static char **pack_paths(const struct strlist *paths, int first, int end)
{
    size_t slots = (size_t)(end - first) + 1;
    size_t size = slots * sizeof(char *);
    for (int i = first; i < end; i++)
        size += strlen(paths->items[i]) + 1;
    char **list = xcalloc(1, size);
    char *text = (char *)(list + slots);
    for (int i = first; i < end; i++) {
        list[i - first] = text;
        text = stpcpy(text, paths->items[i]) + 1;
    }
    return list;
}

static int first_file_of(int part, int parts, int files)
{
    int longer_parts = files % parts;
    return part * (files / parts) + (part < longer_parts ? part : longer_parts);
}

static bool list_split(char ***files, const char *path, struct data_split split,
                       struct error *error)
{
    if (split.part < 0 || split.part >= split.parts)
        return fail_invalid(error, "there is no part %d of %d; parts count from 0", split.part,
                            split.parts);
    struct arena arena = {0};
    struct strlist all;
    bool ok = file_tree_list(&all, &arena, path, error);
    if (ok && all.count == 0)
        ok = fail_invalid(error, "%s has no files", path);
    if (ok)
        *files = pack_paths(&all, first_file_of(split.part, split.parts, all.count),
                            first_file_of(split.part + 1, split.parts, all.count));
    arena_free(&arena);
    return ok;
}

lb_status lb_list_files(const char *path, int part, int parts, char ***files)
{
    struct error error;
    *files = NULL;
    return api_status(list_split(files, path, (struct data_split){part, parts}, &error), &error);
}

static bool read_variable(const char *name, int min, int max, int *number, struct error *error)
{
    const char *text = getenv(name);
    if (text && text_to_int(text, min, max, number))
        return true;
    return fail_invalid(error, "%s must be from %d to %d, not '%s'", name, min, max,
                        text ? text : "");
}

/* From the environment, since an elastic job has another size after each restart. */
static bool read_own_split(struct data_split *split, struct error *error)
{
    static const char *const variables[][2] = {{"PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"},
                                               {"RANK", "WORLD_SIZE"}};
    for (size_t i = 0; i < COUNT_OF(variables); i++)
        if (!text_is_blank(getenv(variables[i][1]))) {
            if (!read_variable(variables[i][1], 1, INT_MAX, &split->parts, error))
                return false;
            return read_variable(variables[i][0], 0, split->parts - 1, &split->part, error);
        }
    return true;
}

static bool list_own_files(char ***files, const struct config_json *file, const char *dataset,
                           struct error *error)
{
    struct arena arena = {0};
    const char *path =
        json_get_text(file->whole.values, arena_printf(&arena, "dataset.%s.data_path", dataset));
    arena_free(&arena);
    if (!*path)
        return fail_invalid(error, "the configuration has no dataset '%s' with a data_path",
                            dataset);
    const char *role = getenv("TRAINING_ROLE");
    if (role && strcasecmp(role, "PSERVER") == 0) {
        *files = xcalloc(1, sizeof **files);
        return true;
    }
    struct data_split split = {0, 1};
    if (file->splits_data && !read_own_split(&split, error))
        return false;
    struct error cause;
    if (!list_split(files, path, split, &cause))
        return fail_invalid(error, "the data_path of dataset '%s': %s", dataset, cause.message);
    return true;
}

lb_status lb_config_files(const lb_config *config, const char *dataset, char ***files)
{
    struct error error;
    *files = NULL;
    return api_status(list_own_files(files, config->file, dataset, &error), &error);
}
