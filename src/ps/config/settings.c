#include "ps/config/settings.h"

#include "base/text.h"
#include "ps/config/fleet_desc.h"
#include "ps/config/table_fields.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define MAX_SIZE_BYTES ((uint64_t)1 << 60)

#define EXAMPLE "{\"tables\": [{\"id\": 0, \"dim\": 16, \"rule\": \"adagrad\"}]}"

struct ps_settings ps_settings_defaults(void)
{
    return (struct ps_settings){.geo_steps = 100,
                                .root = ".",
                                .checkpoints.keep = 3,
                                .timeout = 600 * 1000,
                                .wait_timeout = 3600 * 1000};
}

/* By hand, since strtod() would follow the program's locale. */
static double read_decimal(const char **text)
{
    double value = 0;
    for (; isdigit((unsigned char)**text); ++*text)
        value = value * 10 + (**text - '0');
    if (**text != '.')
        return value;
    for (double scale = 10; isdigit((unsigned char)*++*text); scale *= 10)
        value += (**text - '0') / scale;
    return value;
}

bool size_parse(const char *text, uint64_t *bytes)
{
    static const char units[] = "kmgt";
    if (!isdigit((unsigned char)*text))
        return false;
    double value = read_decimal(&text);
    text += strspn(text, " ");
    const char *unit = *text ? strchr(units, tolower((unsigned char)*text)) : NULL;
    text += unit != NULL;
    bool is_decimal = strcasecmp(text, "b") == 0;
    for (const char *step = units; unit && step <= unit; step++)
        value *= is_decimal ? 1000 : 1024;
    bool has_valid_suffix = !*text || is_decimal || (unit && strcasecmp(text, "ib") == 0);
    if (!has_valid_suffix || !(value <= (double)MAX_SIZE_BYTES))
        return false;
    *bytes = (uint64_t)value;
    return true;
}

static void read_size(struct fields *fields, const char *name, uint64_t *bytes)
{
    const char *text = json_string_value(field_json(fields, name));
    if (!text)
        field_uint64(fields, name, bytes, MAX_SIZE_BYTES);
    else if (!size_parse(text, bytes))
        field_fail(fields, name, "a number of bytes, or a size such as \"4GiB\"");
}

/* 0 is allowed only where it is the default. */
static void read_timeout(struct fields *fields, const char *name, millis *duration)
{
    millis fallback = *duration;
    field_duration(fields, name, duration);
    if (fallback && !*duration)
        field_fail(fields, name, "a number of seconds above 0, or a time such as \"10m\"");
}

static void read_dir(struct fields *fields, const char *name, const char **dir)
{
    field_text(fields, name, dir);
    if (*dir && !**dir)
        field_fail(fields, name, "a directory");
}

static void read_options(struct fields *fields, struct ps_settings *settings)
{
    static const char *const modes[] = {"async", "half_async", "sync", "geo"};
    static const char *const resume_policies[] = {"script", "latest", "none"};
    struct checkpoint_config *checkpoints = &settings->checkpoints;
    settings->mode = (enum training_mode)field_choice(fields, "mode", 0, modes, COUNT_OF(modes));
    field_int(fields, "geo_steps", &settings->geo_steps, 1, INT32_MAX);
    field_int(fields, "threads", &settings->threads, 1, MAX_SHARDS);
    read_size(fields, "memory_limit", &settings->memory_limit);
    field_bool(fields, "evict", &settings->evicts);
    bool encrypts = false;
    field_bool(fields, "encrypt", &encrypts);
    if (json_is_boolean(json_object_get(fields->object, "encrypt")))
        settings->encryption = encrypts ? ENCRYPT_ALWAYS : ENCRYPT_NEVER;
    checkpoints->resume = (enum resume_policy)field_choice(fields, "resume", 0, resume_policies,
                                                           COUNT_OF(resume_policies));
    read_dir(fields, "root", &settings->root);
    read_dir(fields, "checkpoint_dir", &checkpoints->dir);
    read_timeout(fields, "checkpoint_interval", &checkpoints->interval);
    field_int(fields, "checkpoint_keep", &checkpoints->keep, 1, MAX_KEPT_SAVES);
    field_bool(fields, "checkpoint_incremental", &checkpoints->incremental);
    read_timeout(fields, "timeout", &settings->timeout);
    read_timeout(fields, "wait_timeout", &settings->wait_timeout);
}

static void read_tables(struct fields *fields, struct ps_config *config, uint64_t seed)
{
    int count = field_list(fields, "tables", 0, MAX_TABLES);
    config->tables = arena_alloc(fields->arena, (size_t)count, sizeof *config->tables);
    for (int i = 0; i < count && fields_ok(fields); i++, config->table_count++) {
        struct fields entry = field_item(fields, "tables", (size_t)i);
        table_fields(&entry, &config->tables[i], seed);
        if (config_find_table(config, config->tables[i].id))
            field_fail(&entry, "id", "another for each table");
    }
}

/* Paddle puts much else into an opt_info, for its own trainers, so unknown keys are no error. */
static void note_typos(struct fields *fields, struct ps_config *config)
{
    const char *name;
    json_t *value;
    json_object_foreach(fields->object, name, value)
    {
        const char *closest = fields_suggest(fields, name);
        if (closest && strlist_find(&fields->known, name) < 0)
            strlist_add(fields->arena, &config->notices,
                        arena_printf(fields->arena,
                                     "opt_info's \"%s\" is ignored; did you mean %s?", name,
                                     closest));
    }
}

static bool read_object(struct fields *fields, struct ps_settings *settings)
{
    struct ps_config *config = &settings->config;
    const char *description = NULL;
    uint64_t seed = 0;
    read_options(fields, settings);
    field_uint64(fields, "seed", &seed, INT64_MAX / 2);
    field_text(fields, "fleet_desc", &description);
    read_tables(fields, config, seed);
    if (!fields_ok(fields))
        return false;
    if (description && config->table_count)
        return fail_invalid(fields->error,
                            "opt_info has both \"tables\" and \"fleet_desc\"; give one");
    if (!description && !config->table_count)
        return fail_invalid(fields->error,
                            "opt_info describes no tables; give it \"tables\", as in " EXAMPLE
                            ", or Paddle's \"fleet_desc\"");
    if (!description) {
        fields_reject_unknown(fields);
        return fields_ok(fields);
    }
    if (!fleet_desc_read(config, fields->arena, description, strlen(description), fields->error))
        return false;
    for (int i = 0; i < config->table_count; i++)
        config->tables[i].seed += seed;
    note_typos(fields, config);
    return true;
}

bool ps_settings_check(const struct ps_settings *settings, struct error *error)
{
    if (settings->evicts && !settings->memory_limit)
        return fail_invalid(error, "opt_info: \"evict\" needs a \"memory_limit\"");
    if (settings->checkpoints.interval && !settings->checkpoints.dir)
        return fail_invalid(error, "opt_info: \"checkpoint_interval\" needs a \"checkpoint_dir\"");
    if (settings->checkpoints.resume == RESUME_NONE && settings->checkpoints.dir)
        return fail_invalid(error,
                            "opt_info: with \"resume\": \"none\" the servers would start empty, "
                            "and save over their \"checkpoint_dir\"; give only one of the two");
    for (int i = 0; i < settings->config.table_count; i++)
        if (settings->mode == MODE_GEO && settings->config.tables[i].kind == TABLE_CTR)
            return fail_invalid(error,
                                "opt_info: table %d is a CTR table, which geo mode cannot train",
                                settings->config.tables[i].id);
    return true;
}

/* jansson would name only the comment's first character. */
static bool fail_json(const char *text, const json_error_t *problem, struct error *error)
{
    const char *at = text + (problem->position > 0 ? problem->position - 1 : 0);
    int line = 1;
    for (const char *byte = text; byte < at; byte++)
        line += *byte == '\n' || (*byte == '\r' && byte[1] != '\n');
    if (*at == '#' || text_starts(at, "//") || text_starts(at, "/*"))
        return fail_invalid(error, "opt_info, line %d: JSON cannot have a comment; remove it",
                            line);
    return fail_invalid(error, "opt_info, line %d: %s", line, problem->text);
}

/* A fleet_desc may begin with a comment too, and never goes on with a bracket. */
static bool is_json(const char *text)
{
    text += strspn(text, " \t\r\n");
    while (*text == '#') {
        text += strcspn(text, "\r\n");
        text += strspn(text, " \t\r\n");
    }
    return *text == '{' || *text == '[' || *text == '/';
}

bool ps_settings_parse(struct ps_settings *settings, struct arena *arena, const char *text,
                       struct error *error)
{
    *settings = ps_settings_defaults();
    size_t length = strnlen(text, MAX_OPT_INFO_BYTES + 1);
    if (length > MAX_OPT_INFO_BYTES)
        return fail_invalid(error, "an opt_info may be 16 MiB long at most");
    const char *start = text + (text_starts(text, BYTE_ORDER_MARK) ? strlen(BYTE_ORDER_MARK) : 0);
    if (text_is_blank(start))
        start = "{}";
    if (!is_json(start))
        return fleet_desc_read(&settings->config, arena, text, length, error);
    json_error_t problem;
    json_t *object = json_loads(start, JSON_REJECT_DUPLICATES, &problem);
    if (!object)
        return fail_json(start, &problem, error);
    struct fields fields = fields_read_json(object, "opt_info", arena, error);
    bool ok = read_object(&fields, settings);
    json_decref(object);
    return ok;
}

bool ps_settings_read(struct ps_settings *settings, struct arena *arena, const char *text,
                      struct error *error)
{
    if (!ps_settings_parse(settings, arena, text, error))
        return false;
    return ps_settings_check(settings, error);
}
