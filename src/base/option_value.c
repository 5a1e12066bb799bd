#include "base/option_value.h"

#include "base/strlist.h"
#include "base/text.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_WAIT_SECONDS 1e9

static const char *find_ignoring_case(struct arena *arena, const char *choices, const char *text)
{
    struct strlist list = strlist_split(arena, choices, '|');
    const char *wanted = text_trim(arena_strdup(arena, text));
    for (int i = 0; i < list.count; i++)
        if (strcasecmp(list.items[i], wanted) == 0)
            return list.items[i];
    return NULL;
}

static bool convert_boolean(struct arena *arena, struct option_value *value, struct error *error)
{
    int number;
    if (value->def->kind == OPTION_SWITCH && text_to_int(value->text, 0, 1 << 30, &number))
        value->number = number != 0;
    else if (find_ignoring_case(arena, "true|t|yes|y|on|1", value->text))
        value->number = 1;
    else if (find_ignoring_case(arena, "false|f|no|n|off|0", value->text))
        value->number = 0;
    else
        return option_fail(value, error, "true or false");
    return true;
}

static bool convert_integer(struct arena *arena, struct option_value *value, struct error *error)
{
    const struct option_def *def = value->def;
    int number;
    if (!text_to_int(value->text, def->min, def->max, &number))
        return option_fail(value, error,
                           arena_printf(arena, "a whole number from %d to %d", def->min, def->max));
    value->number = number;
    return true;
}

/* Reads the unit at `*text`. Returns its milliseconds, or 0 if it is none. */
static millis read_unit(const char **text)
{
    static const struct {
        const char *name;
        millis length;
    } units[] = {{"ms", 1},      {"s", 1000},    {"sec", 1000},  {"m", 60000},
                 {"min", 60000}, {"h", 3600000}, {"d", 86400000}};
    const char *name = *text + strspn(*text, " ");
    size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz");
    *text = name + length;
    for (size_t i = 0; i < COUNT_OF(units); i++)
        if (strlen(units[i].name) == length && strncmp(units[i].name, name, length) == 0)
            return units[i].length;
    return 0;
}

bool duration_parse(const char *text, millis *duration)
{
    double total = 0;
    millis previous_unit = NEVER;
    do {
        char *end;
        double amount = strtod(text, &end);
        if (end == text || !(amount >= 0))
            return false;
        text = end;
        millis unit = previous_unit == NEVER && text_is_blank(text) ? 1000 : read_unit(&text);
        if (unit == 0 || unit >= previous_unit)
            return false;
        previous_unit = unit;
        total += amount * (double)unit;
    } while (!text_is_blank(text));
    if (total > MAX_WAIT_SECONDS * 1000)
        return false;
    /* 0 switches many things off, so a tiny time must not become that. */
    *duration = clock_later((millis)(total * 2 + 1) / 2, total > 0);
    return true;
}

static bool convert_choice(struct arena *arena, struct option_value *value, struct error *error)
{
    const char *choice = find_ignoring_case(arena, value->def->value, value->text);
    if (!choice) {
        struct strlist choices = strlist_split(arena, value->def->value, '|');
        return option_fail(value, error,
                           arena_printf(arena, "one of %s", strlist_join(arena, &choices, ", ")));
    }
    value->text = choice;
    return true;
}

bool option_value_set(struct arena *arena, struct option_value *value, const char *source,
                      const char *text, struct error *error)
{
    if (value->def->unsupported)
        return fail_invalid(error, "%s is not supported: %s", source, value->def->unsupported);
    value->source = source;
    value->is_inherited = false;
    value->text = text;
    switch (value->def->kind) {
    case OPTION_SWITCH:
    case OPTION_BOOLEAN:
        return convert_boolean(arena, value, error);
    case OPTION_INTEGER:
        return convert_integer(arena, value, error);
    case OPTION_SECONDS:
        if (!duration_parse(text, &value->number))
            return option_fail(value, error, DURATION_FORMS);
        if (value->number < value->def->min)
            return option_fail(value, error, "a time above 0");
        break;
    case OPTION_CHOICE:
        return convert_choice(arena, value, error);
    case OPTION_TEXT:
    case OPTION_PATH:
        break;
    }
    return true;
}

const char *option_value_as_word(struct arena *arena, const struct option_value *value)
{
    const char *flag = value->is_inherited ? strstr(value->source, "--") : value->source;
    return value->def->kind == OPTION_SWITCH && value->number
               ? flag
               : arena_printf(arena, "%s=%s", flag, value->text);
}
