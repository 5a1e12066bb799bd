#include "submit/paddlerec/flat.h"

#include "base/text.h"
#include "submit/paddlerec/config.h"
#include "submit/paddlerec/table.h"

#include <string.h>
#include <strings.h>

enum {
    MAX_VARIABLES = 2000
};

struct flattening {
    struct arena *arena;
    struct flat *flat;
    const char *workspace; /* of the early form, or NULL */
    const char *section;
    struct error *error;
};

/* Also as the last part of a key that was flattened by hand. */
static bool names_credential(const char *key)
{
    const char *last = key ? key + strlen(key) : NULL;
    while (last && last > key && !strchr("_.-", last[-1]))
        last--;
    return last && (!strcasecmp(last, "ak") || !strcasecmp(last, "sk") || !strcasecmp(last, "ugi"));
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool holds_credential(const struct value *value)
{
    for (int i = 0; i < value->count; i++)
        if (holds_credential(value->items[i]))
            return true;
    return names_credential(value->key);
}

static bool is_empty(const struct value *value)
{
    return value->kind == VALUE_NULL || (value->count == 0 && !*value->text);
}

static bool add_entry(struct flattening *flattening, const struct value *value, const char *name,
                      bool is_credential)
{
    struct arena *arena = flattening->arena;
    struct flat *flat = flattening->flat;
    if (flat->count == MAX_VARIABLES)
        return value_refuse(value, flattening->error, "a backend file can have %d values at most",
                            MAX_VARIABLES);
    const char *text = value_python_text(arena, value);
    if (flattening->workspace)
        text = workspace_put(arena, text, flattening->workspace);
    struct flat_entry *entry = &flat->entries[flat->count++];
    *entry = (struct flat_entry){name, text, text, value, flattening->section};
    if (!is_empty(value))
        entry->shown =
            is_credential ? MASK : table_masked(arena, name, text, value->kind == VALUE_LIST);
    entry->text = is_credential ? NULL : text;
    flat->has_credentials |= is_credential && !is_empty(value);
    return true;
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool add_value(struct flattening *flattening, const struct value *value, const char *name,
                      bool is_in_credential)
{
    if (value->kind != VALUE_MAP)
        return add_entry(flattening, value, name, is_in_credential || holds_credential(value));
    for (int i = 0; i < value->count; i++)
        if (!add_value(flattening, value->items[i],
                       arena_printf(flattening->arena, "%s_%s", name, value->items[i]->key),
                       is_in_credential || names_credential(value->key)))
            return false;
    return true;
}

bool flat_read(struct arena *arena, const struct value *file, struct flat *flat,
               struct error *error)
{
    const struct value *workspace = value_get(value_get(file, "engine"), "workspace");
    struct flattening flattening = {arena, flat, workspace ? workspace->text : NULL, NULL, error};
    *flat = (struct flat){.entries = arena_alloc(arena, MAX_VARIABLES, sizeof *flat->entries)};
    for (int i = 0; file && i < file->count; i++) {
        flattening.section = file->items[i]->key;
        if (!add_value(&flattening, file->items[i], file->items[i]->key, false))
            return false;
    }
    return true;
}

const struct flat_entry *flat_find(const struct flat *flat, const struct value *value)
{
    for (int i = 0; i < flat->count; i++)
        if (flat->entries[i].source == value)
            return &flat->entries[i];
    return NULL;
}
