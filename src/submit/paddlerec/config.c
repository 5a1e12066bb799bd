#include "submit/paddlerec/config.h"

#include "base/buffer.h"
#include "base/text.h"
#include "submit/settings.h"

#include <limits.h>
#include <string.h>

enum {
    MAX_ENTRIES = 1000,
    MAX_NAME = 255,
};

const char *workspace_put(struct arena *arena, const char *text, const char *workspace)
{
    struct buffer out = {0};
    for (const char *mark; (mark = strstr(text, WORKSPACE_MARK));
         text = mark + strlen(WORKSPACE_MARK)) {
        buffer_append(&out, text, (size_t)(mark - text));
        buffer_add(&out, workspace);
    }
    buffer_add(&out, text);
    return buffer_finish(&out, arena);
}

const char *config_expand(const struct config *config, const char *text)
{
    char *expanded =
        arena_strdup(config->arena, workspace_put(config->arena, text, config->workspace));
    for (char *at = expanded; (at = strchr(at, '\\'));)
        *at = '/';
    return expanded;
}

const char *config_path(const struct config *config, const struct value *map, const char *key)
{
    const struct value *value = value_get(map, key);
    return value && !text_is_blank(value->text) ? config_expand(config, value->text) : NULL;
}

bool config_enters(const struct value *value)
{
    return value->kind == VALUE_LIST &&
           (text_equal(value->key, "runner") || text_equal(value->key, "phase") ||
            text_equal(value->key, "dataset"));
}

static bool check_lists(const struct value *map, struct error *error);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool check_element(const struct value *element, struct error *error)
{
    const char *name = NULL;
    if (element->kind != VALUE_MAP)
        return value_refuse(element, error, "expected a map, such as '- name: first'");
    if (!setting_text(element, "name", &name, error))
        return false;
    if (!name)
        return value_refuse(element, error, "the key 'name' is missing");
    if (strlen(name) > MAX_NAME)
        return value_refuse(element, error, "a name can have %d bytes at most", MAX_NAME);
    return check_lists(element, error);
}

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static bool check_lists(const struct value *map, struct error *error)
{
    for (int i = 0; i < map->count; i++) {
        const struct value *value = map->items[i];
        if (value->kind == VALUE_MAP && !check_lists(value, error))
            return false;
        if (config_enters(value) && value->count > MAX_ENTRIES)
            return value_refuse(value, error, "this list can have %d elements at most",
                                MAX_ENTRIES);
        for (int j = 0; config_enters(value) && j < value->count; j++)
            if (!check_element(value->items[j], error))
                return false;
    }
    return true;
}

/* Each item takes the place of one with its key, or else comes last. */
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
        int place = 0;
        while (place < map->count && !text_equal(map->items[place]->key, items[i]->key))
            place++;
        both->items[place < map->count ? place : both->count++] = items[i];
    }
    return both;
}

static const struct value *by_name(struct arena *arena, const struct value *root, const char *key)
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

static bool refuse_missing(const struct value *root, const char *key, struct error *error)
{
    struct suggestion best = {0};
    for (int i = 0; i < root->count; i++)
        suggestion_consider(&best, key, root->items[i]->key);
    for (int i = 0; best.word && i < root->count; i++)
        if (root->items[i]->key == best.word)
            return text_equal(best.word, key)
                       ? value_refuse(root->items[i], error, "this key needs a value")
                       : value_refuse(root->items[i], error, "the key '%s' is missing; is this it?",
                                      key);
    return value_refuse(
        root, error,
        "the key '%s' is missing; a config.yaml needs workspace, mode, runner and phase", key);
}

static bool check_list(const struct value *root, const char *key, bool is_required,
                       struct error *error)
{
    const struct value *list = value_get(root, key);
    if (!list)
        return !is_required || refuse_missing(root, key, error);
    return list->kind == VALUE_LIST ||
           value_refuse(list, error,
                        "expected a list of maps, each starting as '- name: first' does");
}

static bool take_workspace(struct config *config, struct error *error)
{
    const struct value *workspace = value_get(config->root, "workspace");
    if (!workspace)
        return refuse_missing(config->root, "workspace", error);
    if (workspace->kind != VALUE_STRING || strlen(workspace->text) >= PATH_MAX)
        return value_refuse(workspace, error, "expected a directory's path, such as \".\"");
    config->workspace = workspace->text;
    return true;
}

bool config_take(struct arena *arena, const struct value *root, struct config *config,
                 struct error *error)
{
    const struct value *parameters = NULL;
    *config = (struct config){.arena = arena, .root = root};
    if (!value_get(root, "workspace") && value_get(value_get(root, "runner"), "train_data_dir"))
        return value_refuse(value_get(root, "runner"), error,
                            "this is a file of PaddleRec 2, which has no engine; submit its "
                            "trainer as a line, such as '-- run tools/trainer.py -m FILE'");
    if (!take_workspace(config, error) || !check_list(root, "runner", true, error) ||
        !check_list(root, "phase", true, error) || !check_list(root, "dataset", false, error) ||
        !setting_section(root, "hyper_parameters", &parameters, error) ||
        !setting_switch(root, "debug", &(bool){false}, error) || !check_lists(root, error))
        return false;
    config->runners = by_name(arena, root, "runner");
    config->phases = by_name(arena, root, "phase");
    config->datasets = by_name(arena, root, "dataset");
    return true;
}

static const char *describe_absence(struct arena *arena, const char *name,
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

bool config_refuse_name(const struct value *source, const char *name, const struct value *entries,
                        struct error *error)
{
    struct arena arena = {0};
    const char *absence = describe_absence(&arena, name, entries);
    if (source)
        value_complain(source, error, "%s", absence);
    else
        error_set(error, ERROR_INVALID, "--mode: %s", absence);
    arena_free(&arena);
    return false;
}

bool config_modes(const struct config *config, const char *chosen, struct strlist *modes,
                  struct error *error)
{
    const struct value *mode = value_get(config->root, "mode");
    if (chosen) {
        strlist_add(config->arena, modes, chosen);
        return value_get(config->runners, chosen) ||
               config_refuse_name(NULL, chosen, config->runners, error);
    }
    if (!mode)
        return refuse_missing(config->root, "mode", error);
    bool is_list = mode->kind == VALUE_LIST && mode->count > 0;
    for (int i = 0; i < (is_list ? mode->count : 1); i++) {
        const struct value *name = is_list ? mode->items[i] : mode;
        if (text_is_blank(name->text))
            return value_refuse(name, error, "expected the name of a runner, or a list of them");
        if (!value_get(config->runners, name->text))
            return config_refuse_name(name, name->text, config->runners, error);
        strlist_add(config->arena, modes, name->text);
    }
    return true;
}
