#include "ps/config/fields.h"

#include "base/text.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    HEX_DIGITS = 16
};

struct fields fields_to_write(void)
{
    return (struct fields){json_object(), true};
}

/* For an object within another. In writing it is a new one, for the caller to put in its place. */
static struct fields fields_within(const struct fields *outer, json_t *object, const char *where)
{
    if (outer->writing)
        return fields_to_write();
    if (!json_is_object(object) && !outer->error->kind)
        error_set(outer->error, ERROR_INVALID, "%s must be a mapping of names to values", where);
    return (struct fields){object, false, where, outer->arena, outer->error};
}

struct fields fields_to_read(json_t *object, const char *where, struct arena *arena,
                             struct error *error)
{
    error->kind = 0;
    return fields_within(&(struct fields){.arena = arena, .error = error}, object, where);
}

json_t *field_value(struct fields *fields, const char *name)
{
    if (fields->writing)
        return NULL;
    if (strlist_find(&fields->known, name) < 0)
        strlist_add(fields->arena, &fields->known, name);
    json_t *value = json_object_get(fields->object, name);
    return json_is_null(value) ? NULL : value;
}

void field_refuse(struct fields *fields, const char *name, const char *expected)
{
    if (fields->error->kind)
        return;
    char *given = json_dumps(json_object_get(fields->object, name), JSON_ENCODE_ANY);
    error_set(fields->error, ERROR_INVALID, "%s: \"%s\" must be %s%s%.60s", fields->where, name,
              expected, given ? ", not " : "", given ? given : "");
    free(given);
}

static void put(const struct fields *fields, const char *name, json_t *value)
{
    json_object_set_new(fields->object, name, value);
}

struct fields field_object(struct fields *fields, const char *name)
{
    if (!fields->writing)
        return fields_within(fields, field_value(fields, name),
                             arena_printf(fields->arena, "%s, \"%s\"", fields->where, name));
    struct fields inner = fields_to_write();
    put(fields, name, inner.object);
    return inner;
}

struct fields field_item(struct fields *fields, const char *name, size_t place)
{
    json_t *list = json_object_get(fields->object, name);
    if (!fields->writing)
        return fields_within(
            fields, json_array_get(list, place),
            arena_printf(fields->arena, "%s, %s[%zu]", fields->where, name, place));
    struct fields inner = fields_to_write();
    json_array_append_new(list, inner.object);
    return inner;
}

int field_list(struct fields *fields, const char *name, int length, int longest)
{
    const json_t *list = field_value(fields, name);
    if (fields->writing) {
        put(fields, name, json_array());
        return length;
    }
    if (!list || (json_is_array(list) && json_array_size(list) <= (size_t)longest))
        return (int)json_array_size(list);
    field_refuse(fields, name, arena_printf(fields->arena, "a list of %d at most", longest));
    return 0;
}

/* 1e9 is a whole number too. */
static json_int_t whole(struct fields *fields, const char *name, json_int_t value, json_int_t min,
                        json_int_t max)
{
    const json_t *given = field_value(fields, name);
    if (fields->writing)
        put(fields, name, json_integer(value));
    if (!given)
        return value;
    double real = json_real_value(given);
    bool fits = real > -0x1p62 && real < 0x1p62 && (double)(json_int_t)real == real;
    json_int_t number = json_is_real(given) && fits ? (json_int_t)real : json_integer_value(given);
    if (json_is_number(given) && fits && number >= min && number <= max)
        return number;
    field_refuse(fields, name,
                 arena_printf(fields->arena, "a whole number from %lld to %lld", min, max));
    return value;
}

void field_int(struct fields *fields, const char *name, int *value, int min, int max)
{
    *value = (int)whole(fields, name, *value, min, max);
}

void field_count(struct fields *fields, const char *name, uint64_t *value, uint64_t max)
{
    *value = (uint64_t)whole(fields, name, (json_int_t)*value, 0, (json_int_t)max);
}

void field_bits(struct fields *fields, const char *name, uint64_t *value)
{
    char digits[HEX_DIGITS + 1];
    snprintf(digits, sizeof digits, "%016" PRIx64, *value);
    const char *text = digits;
    field_text(fields, name, &text);
    if (strlen(text) == HEX_DIGITS && strspn(text, "0123456789abcdef") == HEX_DIGITS)
        *value = strtoull(text, NULL, 16);
    else
        field_refuse(fields, name, "16 hexadecimal digits");
}

void field_double(struct fields *fields, const char *name, double *value)
{
    const json_t *given = field_value(fields, name);
    if (fields->writing) /* JSON has no infinity */
        put(fields, name,
            json_real(*value >= -DBL_MAX && *value <= DBL_MAX ? *value
                      : *value < 0                            ? -DBL_MAX
                                                              : DBL_MAX));
    else if (json_is_number(given))
        *value = json_number_value(given);
    else if (given)
        field_refuse(fields, name, "a number");
}

void field_float(struct fields *fields, const char *name, float *value)
{
    double wide = *value;
    field_double(fields, name, &wide);
    *value = wide > FLT_MAX ? INFINITY : wide < -FLT_MAX ? -INFINITY : (float)wide;
}

void field_flag(struct fields *fields, const char *name, bool *value)
{
    const json_t *given = field_value(fields, name);
    if (fields->writing)
        put(fields, name, json_boolean(*value));
    else if (json_is_boolean(given))
        *value = json_is_true(given);
    else if (given)
        field_refuse(fields, name, "true or false");
}

void field_text(struct fields *fields, const char *name, const char **value)
{
    const json_t *given = field_value(fields, name);
    if (fields->writing && *value)
        put(fields, name, json_text(*value));
    else if (json_is_string(given))
        *value = arena_strdup(fields->arena, json_string_value(given));
    else if (given)
        field_refuse(fields, name, "text");
}

int field_choice(struct fields *fields, const char *name, int value, const char *const *words,
                 int count)
{
    const json_t *given = field_value(fields, name);
    if (fields->writing)
        put(fields, name, json_string(words[value]));
    if (!given)
        return value;
    struct strlist all = {0};
    for (int i = 0; i < count; i++) {
        if (json_is_string(given) && strcasecmp(json_string_value(given), words[i]) == 0)
            return i;
        strlist_add(fields->arena, &all, words[i]);
    }
    field_refuse(fields, name,
                 arena_printf(fields->arena, "one of %s", strlist_join(fields->arena, &all, ", ")));
    return value;
}

const char *fields_suggest(const struct fields *fields, const char *name)
{
    struct suggestion best = {0};
    for (int i = 0; i < fields->known.count; i++)
        suggestion_consider(&best, name, fields->known.items[i]);
    return best.word;
}

void fields_refuse_unknown(struct fields *fields)
{
    const char *name;
    json_t *value;
    json_object_foreach(fields->object, name, value)
    {
        if (fields->writing || fields->error->kind || strlist_find(&fields->known, name) >= 0)
            continue;
        const char *likely = fields_suggest(fields, name);
        error_set(fields->error, ERROR_INVALID, "%s: \"%.60s\" is unknown here; %s %s%s",
                  fields->where, name, likely ? "did you mean" : "there are",
                  likely ? likely : strlist_join(fields->arena, &fields->known, ", "),
                  likely ? "?" : "");
    }
}
