#include "submit/paddlerec/config.h"

#include "base/buffer.h"
#include "base/text.h"

#include <limits.h>
#include <string.h>

enum {
    MAX_ENTRIES = 1000,
    MAX_NAME_BYTES = 255,
};

const char *rec_replace_workspace(struct arena *arena, const char *text, const char *workspace)
{
    struct buffer out = {0};
    for (const char *found; (found = strstr(text, WORKSPACE_PLACEHOLDER));
         text = found + strlen(WORKSPACE_PLACEHOLDER)) {
        buffer_append(&out, text, (size_t)(found - text));
        buffer_add(&out, workspace);
    }
    buffer_add(&out, text);
    return buffer_finish(&out, arena);
}

const char *rec_config_expand(const struct rec_config *config, const char *text)
{
    char *expanded =
        arena_strdup(config->arena, rec_replace_workspace(config->arena, text, config->workspace));
    for (char *at = expanded; *at; at++)
        if (*at == '\\')
            *at = '/';
    return expanded;
}

const char *rec_config_path(const struct rec_config *config, const struct value *map,
                            const char *key)
{
    const struct value *value = value_get(map, key);
    return value && !text_is_blank(value->text) ? rec_config_expand(config, value->text) : NULL;
}

bool rec_is_named_list(const struct value *value)
{
    return value->kind == VALUE_LIST &&
           (text_equal(value->key, "runner") || text_equal(value->key, "phase") ||
            text_equal(value->key, "dataset"));
}

static bool check_named_lists(struct arena *arena, const struct value *map, struct error *error);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool check_element(struct arena *arena, const struct value *element, struct error *error)
{
    if (element->kind != VALUE_MAP)
        return value_fail(element, error, "expected a map, such as '- name: first'");
    const char *name = NULL;
    struct fields fields = fields_read_yaml(element, arena, error);
    field_require(&fields, "name");
    field_text(&fields, "name", &name);
    if (!fields_ok(&fields))
        return false;
    if (strlen(name) > MAX_NAME_BYTES)
        return value_fail(element, error, "a name can have %d bytes at most", MAX_NAME_BYTES);
    return check_named_lists(arena, element, error);
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool check_named_lists(struct arena *arena, const struct value *map, struct error *error)
{
    for (int i = 0; i < map->count; i++) {
        const struct value *value = map->items[i];
        if (value->kind == VALUE_MAP && !check_named_lists(arena, value, error))
            return false;
        if (rec_is_named_list(value) && value->count > MAX_ENTRIES)
            return value_fail(value, error, "this list can have %d elements at most", MAX_ENTRIES);
        for (int j = 0; rec_is_named_list(value) && j < value->count; j++)
            if (!check_element(arena, value->items[j], error))
                return false;
    }
    return true;
}

/* A copy of `map` in which each item replaces the one with its key, or else is appended. */
static struct value *overlay(struct arena *arena, const struct value *map,
                             const struct value **items, int count)
{
    struct value *both = arena_alloc(arena, 1, sizeof *both);
    *both = *map;
    both->items = (const struct value **)arena_alloc(arena, (size_t)map->count + (size_t)count,
                                                     sizeof(void *));
    for (int i = 0; i < map->count; i++)
        both->items[i] = map->items[i];
    for (int i = 0; i < count; i++) {
        int index = 0;
        while (index < map->count && !text_equal(map->items[index]->key, items[i]->key))
            index++;
        both->items[index < map->count ? index : both->count++] = items[i];
    }
    return both;
}

static const struct value *index_by_name(struct arena *arena, const struct value *root,
                                         const char *key)
{
    const struct value *list = value_get(root, key);
    struct value *entries = arena_alloc(arena, 1, sizeof *entries);
    *entries = (struct value){.kind = VALUE_MAP, .text = "", .key = key};
    for (int i = 0; list && i < list->count; i++) {
        const struct value *element = list->items[i];
        const char *name = value_get(element, "name")->text;
        const struct value *earlier = value_get(entries, name);
        struct value *entry = overlay(arena, earlier ? earlier : element, element->items,
                                      earlier ? element->count : 0);
        entry->key = name;
        entries = overlay(arena, entries, (const struct value *[]){entry}, 1);
    }
    return entries;
}

static bool fail_missing_key(const struct value *root, const char *key, struct error *error)
{
    struct suggestion best = {0};
    for (int i = 0; i < root->count; i++)
        suggestion_consider(&best, key, root->items[i]->key);
    for (int i = 0; best.word && i < root->count; i++)
        if (root->items[i]->key == best.word)
            return text_equal(best.word, key)
                       ? value_fail(root->items[i], error, "this key needs a value")
                       : value_fail(root->items[i], error, "the key '%s' is missing; is this it?",
                                    key);
    return value_fail(
        root, error,
        "the key '%s' is missing; a config.yaml needs workspace, mode, runner and phase", key);
}

static bool check_list(const struct value *root, const char *key, bool is_required,
                       struct error *error)
{
    const struct value *list = value_get(root, key);
    if (!list)
        return is_required ? fail_missing_key(root, key, error) : true;
    if (list->kind != VALUE_LIST)
        return value_fail(list, error,
                          "expected a list of maps, each starting as '- name: first' does");
    return true;
}

static bool read_workspace(struct rec_config *config, struct error *error)
{
    const struct value *workspace = value_get(config->root, "workspace");
    if (!workspace)
        return fail_missing_key(config->root, "workspace", error);
    if (workspace->kind != VALUE_STRING || strlen(workspace->text) >= PATH_MAX)
        return value_fail(workspace, error, "expected a directory's path, such as \".\"");
    config->workspace = workspace->text;
    return true;
}

bool rec_config_read(struct arena *arena, const struct value *root, struct rec_config *config,
                     struct error *error)
{

    *config = (struct rec_config){.arena = arena, .root = root};
    if (!value_get(root, "workspace") && value_get(value_get(root, "runner"), "train_data_dir"))
        return value_fail(value_get(root, "runner"), error,
                          "this is a file of PaddleRec 2, which has no engine; submit its "
                          "trainer as a line, such as '-- run tools/trainer.py -m FILE'");
    if (!read_workspace(config, error) || !check_list(root, "runner", true, error) ||
        !check_list(root, "phase", true, error) || !check_list(root, "dataset", false, error))
        return false;
    struct fields fields = fields_read_yaml(root, arena, error);
    field_object(&fields, "hyper_parameters");
    field_bool(&fields, "debug", &(bool){false});
    if (!fields_ok(&fields) || !check_named_lists(arena, root, error))
        return false;
    config->runners = index_by_name(arena, root, "runner");
    config->phases = index_by_name(arena, root, "phase");
    config->datasets = index_by_name(arena, root, "dataset");
    return true;
}

static const char *unknown_name_message(struct arena *arena, const char *name,
                                        const struct value *entries)
{
    struct suggestion best = {0};
    struct strlist names = {0};
    for (int i = 0; i < entries->count; i++) {
        suggestion_consider(&best, name, entries->items[i]->key);
        strlist_add(arena, &names, entries->items[i]->key);
    }
    const char *advice = best.word     ? arena_printf(arena, "did you mean '%s'?", best.word)
                         : names.count ? arena_printf(arena, "the file has %.300s",
                                                      strlist_join(arena, &names, ", "))
                                       : "the file has none";
    return arena_printf(arena, "no %s is named '%.60s'; %s", entries->key, name, advice);
}

bool rec_fail_unknown_name(const struct value *source, const char *name,
                           const struct value *entries, struct error *error)
{
    struct arena arena = {0};
    const char *message = unknown_name_message(&arena, name, entries);
    if (source)
        value_error(source, error, "%s", message);
    else
        error_set(error, ERROR_INVALID, "--mode: %s", message);
    arena_free(&arena);
    return false;
}

bool rec_config_modes(const struct rec_config *config, const char *chosen, struct strlist *modes,
                      struct error *error)
{
    const struct value *mode = value_get(config->root, "mode");
    if (chosen) {
        strlist_add(config->arena, modes, chosen);
        if (!value_get(config->runners, chosen))
            return rec_fail_unknown_name(NULL, chosen, config->runners, error);
        return true;
    }
    if (!mode)
        return fail_missing_key(config->root, "mode", error);
    bool is_list = mode->kind == VALUE_LIST && mode->count > 0;
    for (int i = 0; i < (is_list ? mode->count : 1); i++) {
        const struct value *name = is_list ? mode->items[i] : mode;
        if (text_is_blank(name->text))
            return value_fail(name, error, "expected the name of a runner, or a list of them");
        if (!value_get(config->runners, name->text))
            return rec_fail_unknown_name(name, name->text, config->runners, error);
        strlist_add(config->arena, modes, name->text);
    }
    return true;
}
