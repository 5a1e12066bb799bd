/* Looking values up by dotted name. */
#include "config/resolved.h"

#include "base/api_status.h"
#include "base/text.h"

#include <locale.h>
#include <stdlib.h>
#include <string.h>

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

/* The whole is flat and sections are nested, and in both a key may have dots of its own. */
static const json_t *find(const lb_config *config, const char *name)
{
    const json_t *value = NULL;
    for (const json_t *map = config ? config->values : NULL; map; map = enter(map, &name))
        if ((value = json_object_get(map, name)))
            break;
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

/* The value is not shown, since it may be a secret. */
static lb_status absent_or_wrong(const lb_config *config, const char *name, const json_t *found,
                                 const char *wanted)
{
    struct error error;
    return api_status(!found ||
                          fail_invalid(&error, "in the configuration, %s%s must be %s, not %s",
                                       config->prefix, name, wanted, kind_of(found)),
                      &error);
}

lb_status lb_config_text(const lb_config *config, const char *name, const char **value)
{
    const json_t *found = find(config, name);
    if (!json_is_string(found))
        return absent_or_wrong(config, name, found, "text");
    *value = json_string_value(found);
    return LB_OK;
}

lb_status lb_config_integer(const lb_config *config, const char *name, int64_t *value)
{
    const json_t *found = find(config, name);
    if (!json_is_integer(found))
        return absent_or_wrong(config, name, found, "a whole number");
    *value = json_integer_value(found);
    return LB_OK;
}

/* The program may have set a locale with a decimal comma. */
static bool read_number_in_text(const char *text, double *number)
{
    locale_t plain = newlocale(LC_NUMERIC_MASK, "C", NULL);
    char *end = NULL;
    double read = plain ? strtod_l(text, &end, plain) : 0;
    if (plain)
        freelocale(plain);
    if (!end || end == text || !text_is_blank(end) || strpbrk(text, "xX("))
        return false;
    *number = read;
    return true;
}

static bool read_number(const json_t *json, double *number)
{
    if (json_is_number(json))
        *number = json_number_value(json);
    return json_is_number(json) ||
           (json_is_string(json) && read_number_in_text(json_string_value(json), number));
}

lb_status lb_config_number(const lb_config *config, const char *name, double *value)
{
    const json_t *found = find(config, name);
    return read_number(found, value) ? LB_OK : absent_or_wrong(config, name, found, "a number");
}

lb_status lb_config_boolean(const lb_config *config, const char *name, int *value)
{
    const json_t *found = find(config, name);
    if (!json_is_boolean(found))
        return absent_or_wrong(config, name, found, "true or false");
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
