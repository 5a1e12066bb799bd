#include "base/fields.h"

#include "base/option_value.h"
#include "base/text.h"

#include <float.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_SECONDS 1e9
#define YAML_MAP "a map, with its keys indented below it"

enum {
    HEX_DIGITS = 16
};

static void yaml_fail(const struct fields *fields, const struct value *value, const char *expected)
{
    if (!fields_ok(fields))
        return;
    if (value_is_scalar(value))
        value_error(value, fields->error, "expected %s, not '%.60s'", expected, value->text);
    else
        value_error(value, fields->error, "expected %s, not a %s", expected,
                    value->kind == VALUE_LIST ? "list" : "map");
}

/* PaddleRec's templates leave unused keys as "". */
static const struct value *unless_blank(const struct value *yaml)
{
    return yaml && value_is_scalar(yaml) && text_is_blank(yaml->text) ? NULL : yaml;
}

static struct fields nested_json(const struct fields *parent, json_t *object, const char *where)
{
    if (!json_is_object(object) && fields_ok(parent))
        error_set(parent->error, ERROR_INVALID, "%s must be a mapping of names to values", where);
    return (struct fields){
        .object = object, .where = where, .arena = parent->arena, .error = parent->error};
}

static struct fields nested_yaml(const struct fields *parent, const struct value *map)
{
    if (map && map->kind != VALUE_MAP) {
        yaml_fail(parent, map, YAML_MAP);
        map = NULL;
    }
    return (struct fields){
        .map = map, .where = parent->where, .arena = parent->arena, .error = parent->error};
}

struct fields fields_read_json(json_t *object, const char *where, struct arena *arena,
                               struct error *error)
{
    error->kind = ERROR_NONE;
    return nested_json(&(struct fields){.arena = arena, .error = error}, object, where);
}

struct fields fields_read_yaml(const struct value *map, struct arena *arena, struct error *error)
{
    error->kind = ERROR_NONE;
    return nested_yaml(&(struct fields){.where = "the file", .arena = arena, .error = error},
                       unless_blank(map));
}

struct fields fields_write_json(void)
{
    return (struct fields){.object = json_object(), .writing = true};
}

/* At most one of the two is set, and neither when writing. */
struct field_member {
    json_t *json;
    const struct value *yaml;
};

static struct field_member find(struct fields *fields, const char *name)
{
    if (fields->writing)
        return (struct field_member){0};
    if (strlist_find(&fields->known, name) < 0)
        strlist_add(fields->arena, &fields->known, name);
    json_t *json = json_object_get(fields->object, name);
    const struct value *yaml = unless_blank(value_get(fields->map, name));
    return (struct field_member){.json = json_is_null(json) ? NULL : json, .yaml = yaml};
}

/* A JSON string or any YAML scalar; otherwise NULL. */
static const char *member_text(struct field_member member)
{
    if (member.yaml)
        return value_is_scalar(member.yaml) ? member.yaml->text : NULL;
    return json_string_value(member.json);
}

json_t *field_json(struct fields *fields, const char *name)
{
    return find(fields, name).json;
}

const struct value *field_yaml(struct fields *fields, const char *name)
{
    return find(fields, name).yaml;
}

bool field_has(struct fields *fields, const char *name)
{
    struct field_member member = find(fields, name);
    return member.json || member.yaml;
}

void field_require(struct fields *fields, const char *name)
{
    if (field_has(fields, name) || fields->writing || !fields_ok(fields))
        return;
    if (fields->map)
        value_error(fields->map, fields->error, "the key '%s' is missing", name);
    else
        error_set(fields->error, ERROR_INVALID, "%s: \"%s\" is missing", fields->where, name);
}

void field_fail(struct fields *fields, const char *name, const char *expected)
{
    if (fields->writing || !fields_ok(fields))
        return;
    const struct value *yaml = value_get(fields->map, name);
    if (yaml) {
        yaml_fail(fields, yaml, expected);
    } else if (fields->map) {
        value_error(fields->map, fields->error, "the key '%s' must be %s", name, expected);
    } else {
        char *given = json_dumps(json_object_get(fields->object, name), JSON_ENCODE_ANY);
        error_set(fields->error, ERROR_INVALID, "%s: \"%s\" must be %s%s%.60s", fields->where, name,
                  expected, given ? ", not " : "", given ? given : "");
        free(given);
    }
}

/* Scalars */

/* Takes what a boolean option would, such as "yes" in quotes, or 1. */
static bool yaml_to_bool(struct arena *arena, const struct value *yaml, bool *value)
{
    struct option_value option = {.def = &(struct option_def){.kind = OPTION_BOOLEAN}};
    if (!value_is_scalar(yaml) ||
        !option_value_set(arena, &option, "", yaml->text, &(struct error){0}))
        return false;
    *value = option.number != 0;
    return true;
}

void field_bool(struct fields *fields, const char *name, bool *value)
{
    struct field_member member = find(fields, name);
    if (fields->writing)
        json_object_set_new(fields->object, name, json_boolean(*value));
    else if (json_is_boolean(member.json))
        *value = json_is_true(member.json);
    else if (member.json || (member.yaml && !yaml_to_bool(fields->arena, member.yaml, value)))
        field_fail(fields, name, "true or false");
}

static bool double_to_int64(double real, int64_t *number)
{
    if (!(real > -0x1p62 && real < 0x1p62) || (double)(int64_t)real != real)
        return false;
    *number = (int64_t)real;
    return true;
}

static bool member_to_int64(struct field_member member, int64_t *number)
{
    if (json_is_integer(member.json)) {
        *number = json_integer_value(member.json);
        return true;
    }
    if (member.json) /* 1e9 is a whole number too */
        return json_is_real(member.json) && double_to_int64(json_real_value(member.json), number);
    /* YAML 1.1 reads 2:4 in base 60, which nobody who types it means. */
    if (member.yaml->kind == VALUE_INTEGER)
        return !strchr(member.yaml->text, ':') && double_to_int64(member.yaml->number, number);
    int quoted;
    if (member.yaml->kind != VALUE_STRING ||
        !text_to_int(member.yaml->text, INT_MIN, INT_MAX, &quoted))
        return false;
    *number = quoted;
    return true;
}

void field_int64(struct fields *fields, const char *name, int64_t *value, int64_t min, int64_t max)
{
    struct field_member member = find(fields, name);
    if (fields->writing)
        json_object_set_new(fields->object, name, json_integer(*value));
    if (!member.json && !member.yaml)
        return;
    int64_t number = 0;
    if (member_to_int64(member, &number) && number >= min && number <= max)
        *value = number;
    else
        field_fail(
            fields, name,
            arena_printf(fields->arena, "a whole number from %" PRId64 " to %" PRId64, min, max));
}

void field_int(struct fields *fields, const char *name, int *value, int min, int max)
{
    int64_t wide = *value;
    field_int64(fields, name, &wide, min, max);
    *value = (int)wide;
}

void field_uint64(struct fields *fields, const char *name, uint64_t *value, uint64_t max)
{
    int64_t number = (int64_t)*value;
    field_int64(fields, name, &number, 0, (int64_t)max);
    *value = (uint64_t)number;
}

void field_hex64(struct fields *fields, const char *name, uint64_t *value)
{
    char digits[HEX_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, *value);
    const char *text = digits;
    field_text(fields, name, &text);
    if (strlen(text) == HEX_DIGITS && strspn(text, "0123456789abcdef") == HEX_DIGITS)
        *value = strtoull(text, NULL, 16);
    else
        field_fail(fields, name, "16 hexadecimal digits");
}

/* YAML 1.1 takes 1e-3 for a string, since it has no point. */
static bool yaml_to_double(const struct value *yaml, double *value)
{
    if (yaml->kind == VALUE_INTEGER || yaml->kind == VALUE_FLOAT) {
        *value = yaml->number;
        return true;
    }
    char *end;
    double number = strtod(yaml->text, &end);
    if (yaml->kind != VALUE_STRING || !isfinite(number) || !text_is_blank(end))
        return false;
    *value = number;
    return true;
}

void field_double(struct fields *fields, const char *name, double *value)
{
    struct field_member member = find(fields, name);
    double limit = *value < 0 ? -DBL_MAX : DBL_MAX; /* JSON has no infinity */
    if (fields->writing)
        json_object_set_new(fields->object, name, json_real(isfinite(*value) ? *value : limit));
    else if (json_is_number(member.json))
        *value = json_number_value(member.json);
    else if (member.json || (member.yaml && !yaml_to_double(member.yaml, value)))
        field_fail(fields, name, "a number");
}

void field_float(struct fields *fields, const char *name, float *value)
{
    double wide = *value;
    field_double(fields, name, &wide);
    *value = wide > FLT_MAX ? INFINITY : wide < -FLT_MAX ? -INFINITY : (float)wide;
}

void field_duration(struct fields *fields, const char *name, millis *value)
{
    struct field_member member = find(fields, name);
    const char *text = member_text(member);
    double seconds = json_number_value(member.json);
    if (fields->writing) {
        json_object_set_new(fields->object, name, json_real(clock_seconds(*value)));
    } else if (json_is_number(member.json) && seconds >= 0) {
        /* 0 switches many things off, so a tiny duration must not round to it. */
        seconds = seconds < MAX_SECONDS ? seconds : MAX_SECONDS;
        *value = clock_later((millis)(seconds * 2000 + 1) / 2, seconds > 0);
    } else if ((member.json || member.yaml) && (!text || !duration_parse(text, value))) {
        field_fail(fields, name, DURATION_FORMS);
    }
}

void field_text(struct fields *fields, const char *name, const char **value)
{
    struct field_member member = find(fields, name);
    const char *text = member_text(member);
    if (fields->writing && *value)
        json_object_set_new(fields->object, name, json_text(*value));
    else if (text)
        *value = member.json ? arena_strdup(fields->arena, text) : text;
    else if (member.json || member.yaml)
        field_fail(fields, name, "text");
}

int field_choice(struct fields *fields, const char *name, int value, const char *const *choices,
                 int count)
{
    struct field_member member = find(fields, name);
    if (fields->writing)
        json_object_set_new(fields->object, name, json_string(choices[value]));
    if (!member.json && !member.yaml)
        return value;
    const char *text = member_text(member);
    for (int i = 0; text && i < count; i++)
        if (strcasecmp(text, choices[i]) == 0)
            return i;
    struct strlist all = {0};
    for (int i = 0; i < count; i++)
        strlist_add(fields->arena, &all, choices[i]);
    field_fail(fields, name,
               arena_printf(fields->arena, "one of %s", strlist_join(fields->arena, &all, ", ")));
    return value;
}

/* Containers */

/* -1 if it is not a list, and 0 if it is missing. */
static int64_t member_length(struct field_member member)
{
    if (member.yaml)
        return member.yaml->kind == VALUE_LIST ? member.yaml->count : -1;
    return !member.json || json_is_array(member.json) ? (int64_t)json_array_size(member.json) : -1;
}

void field_strings(struct fields *fields, const char *name, struct strlist *list)
{
    struct field_member member = find(fields, name);
    int64_t length = member_length(member);
    if (fields->writing)
        json_object_set_new(fields->object, name, json_texts(list));
    else if (length < 0)
        field_fail(fields, name, "a list of strings");
    for (int64_t i = 0; i < length; i++) {
        struct field_member item = {.json = json_array_get(member.json, (size_t)i),
                                    .yaml = member.yaml ? member.yaml->items[i] : NULL};
        const char *text = member_text(item);
        if (text)
            strlist_add(fields->arena, list, item.json ? arena_strdup(fields->arena, text) : text);
        else if (item.yaml)
            yaml_fail(fields, item.yaml, "a word (put it in quotes)");
        else
            field_fail(fields, name, "a list of strings");
    }
}

struct fields field_object(struct fields *fields, const char *name)
{
    if (fields->writing) {
        struct fields nested = fields_write_json();
        json_object_set_new(fields->object, name, nested.object);
        return nested;
    }
    struct field_member member = find(fields, name);
    if (!member.json)
        return nested_yaml(fields, member.yaml);
    return nested_json(fields, member.json,
                       arena_printf(fields->arena, "%s, \"%s\"", fields->where, name));
}

int field_list(struct fields *fields, const char *name, int length, int max_length)
{
    if (fields->writing) {
        json_object_set_new(fields->object, name, json_array());
        return length;
    }
    int64_t found = member_length(find(fields, name));
    if (found >= 0 && found <= max_length)
        return (int)found;
    field_fail(fields, name, arena_printf(fields->arena, "a list of %d at most", max_length));
    return 0;
}

struct fields field_item(struct fields *fields, const char *name, size_t index)
{
    json_t *list = json_object_get(fields->object, name);
    if (fields->writing) {
        struct fields nested = fields_write_json();
        json_array_append_new(list, nested.object);
        return nested;
    }
    const struct value *yaml = value_get(fields->map, name);
    if (yaml)
        return nested_yaml(fields, index < (size_t)yaml->count ? yaml->items[index] : NULL);
    return nested_json(fields, json_array_get(list, index),
                       arena_printf(fields->arena, "%s, %s[%zu]", fields->where, name, index));
}

/* Unknown members */

const char *fields_suggest(const struct fields *fields, const char *name)
{
    struct suggestion best = {0};
    for (int i = 0; i < fields->known.count; i++)
        suggestion_consider(&best, name, fields->known.items[i]);
    return best.word;
}

/* `yaml` is NULL for a member of a JSON object. */
static void reject_if_unknown(struct fields *fields, const char *name, const struct value *yaml)
{
    if (!fields_ok(fields) || strlist_find(&fields->known, name) >= 0)
        return;
    const char *closest = fields_suggest(fields, name);
    const char *all = strlist_join(fields->arena, &fields->known, ", ");
    if (yaml && closest)
        value_error(yaml, fields->error, "unknown key; did you mean '%s'?", closest);
    else if (yaml)
        value_error(yaml, fields->error, "unknown key; those here are %s", all);
    else if (closest)
        error_set(fields->error, ERROR_INVALID, "%s: \"%.60s\" is unknown here; did you mean %s?",
                  fields->where, name, closest);
    else
        error_set(fields->error, ERROR_INVALID, "%s: \"%.60s\" is unknown here; there are %s",
                  fields->where, name, all);
}

void fields_reject_unknown(struct fields *fields)
{
    if (fields->writing)
        return;
    for (int i = 0; fields->map && i < fields->map->count; i++)
        reject_if_unknown(fields, fields->map->items[i]->key, fields->map->items[i]);
    for (void *at = json_object_iter(fields->object); at;
         at = json_object_iter_next(fields->object, at))
        reject_if_unknown(fields, json_object_iter_key(at), NULL);
}
