#include "submit/paddlerec/resolved.h"

#include "base/text.h"
#include "submit/paddlerec/packing.h"
#include "submit/paddlerec/table.h"
#include "submit/settings.h"

#include <limits.h>

enum {
    RESOLVED_VERSION = 1,
    PRINT_INTERVAL = 20,
};

struct resolving {
    const struct config *config;
    const struct file_set *file_set;
};

static json_t *describe(const struct resolving *resolving, const struct value *value);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static json_t *describe_map(const struct resolving *resolving, const struct value *map)
{
    json_t *json = json_object();
    for (int i = 0; i < map->count; i++)
        json_object_set_new(json, map->items[i]->key, describe(resolving, map->items[i]));
    return json;
}

/* The engine takes "3" for a count and 2020 for a directory, and so must the job's processes. */
static enum value_kind kind_meant(const struct value *value)
{
    static const char *const entries[] = {"runner[", "phase[", "dataset[", NULL};
    static const char *const counts[] = {"epochs",
                                         "print_interval",
                                         "save_checkpoint_interval",
                                         "save_inference_interval",
                                         "save_step_interval",
                                         "thread_num",
                                         "batch_size",
                                         NULL};
    static const char *const texts[] = {"name",
                                        "dataset_name",
                                        "model",
                                        "data_path",
                                        "init_model_path",
                                        "save_checkpoint_path",
                                        "save_inference_path",
                                        "sparse_slots",
                                        "dense_slots",
                                        NULL};
    if (text_equal(value->path, "debug"))
        return VALUE_BOOLEAN;
    if (!*value->text || value->kind == VALUE_NULL || !text_starts_any(value->path, entries))
        return value->kind;
    return text_is_among(value->key, counts)            ? VALUE_INTEGER
           : text_is_among(value->key, texts)           ? VALUE_STRING
           : text_equal(value->key, "shuffle_filelist") ? VALUE_BOOLEAN
                                                        : value->kind;
}

/* NULL unless it was typed as something else than the count or the switch that it is. */
static json_t *convert(const struct value *value, enum value_kind kind)
{
    const struct value holder = {.kind = VALUE_MAP, .items = &value, .count = 1};
    int number;
    bool is_on = false;
    if (kind == value->kind)
        return NULL;
    if (kind == VALUE_INTEGER && text_to_int(value->text, -1, INT_MAX, &number))
        return json_integer(number);
    if (kind == VALUE_BOOLEAN && setting_switch(&holder, value->key, &is_on, &(struct error){0}))
        return json_boolean(is_on);
    return NULL;
}

/* As in PaddleRec, nothing is substituted within a list. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static json_t *describe(const struct resolving *resolving, const struct value *value)
{
    const struct config *config = resolving->config;
    if (value->kind == VALUE_MAP)
        return describe_map(resolving, value);
    enum value_kind kind = kind_meant(value);
    json_t *converted = convert(value, kind);
    if (converted || kind != VALUE_STRING)
        return converted ? converted : value_json(value);
    if (text_equal(value->path, "workspace"))
        return json_text(config_expand(config, config->workspace));
    if (text_equal(value->key, "command"))
        return json_text(workspace_put(config->arena, value->text, config->workspace));
    const char *text = config_expand(config, value->text);
    bool is_path = packing_key_is_code(value->key) || text_equal(value->key, "data_path");
    return json_text(is_path ? packing_path_on_node(config->arena, resolving->file_set, text)
                             : text);
}

typedef void leaf_taker(const struct resolving *resolving, const char *name,
                        const struct value *leaf, void *context);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static void flatten(const struct resolving *resolving, const struct value *map, const char *prefix,
                    leaf_taker *take, void *context)
{
    struct arena *arena = resolving->config->arena;
    for (int i = 0; i < map->count; i++) {
        const struct value *value = map->items[i];
        const char *name = arena_printf(arena, "%s%s", prefix, value->key);
        if (value->kind == VALUE_MAP)
            flatten(resolving, value, arena_printf(arena, "%s.", name), take, context);
        else if (!config_enters(value))
            take(resolving, name, value, context);
        for (int j = 0; config_enters(value) && j < value->count; j++)
            flatten(resolving, value->items[j],
                    arena_printf(arena, "%s.%s.", name, value_get(value->items[j], "name")->text),
                    take, context);
    }
}

static void add_member(const struct resolving *resolving, const char *name,
                       const struct value *leaf, void *object)
{
    json_object_set_new(object, name, describe(resolving, leaf));
}

/* Frees `defaults`. */
static json_t *with_defaults(json_t *json, json_t *defaults)
{
    const char *key;
    json_t *fallback;
    json_object_foreach(defaults, key, fallback)
    {
        const json_t *own = json_object_get(json, key);
        if (!own || json_is_null(own) || text_equal(json_string_value(own), ""))
            json_object_set(json, key, fallback);
    }
    json_decref(defaults);
    return json;
}

static json_t *describe_entry(const struct resolving *resolving, const struct value *entry,
                              json_t *defaults)
{
    json_t *json = describe_map(resolving, entry);
    json_object_set_new(json, "name", json_text(entry->key)); /* with nothing substituted */
    return with_defaults(json, defaults);
}

static json_t *describe_runner(const struct resolving *resolving, const struct runner *runner)
{
    json_t *json =
        describe_entry(resolving, runner->keys,
                       json_pack("{si si si ss ss}", "epochs", 1, "print_interval", PRINT_INTERVAL,
                                 "save_checkpoint_interval", 1, "init_model_path", "",
                                 "trainer_class", runner->trainer_class));
    json_t *names = json_array();
    for (int i = 0; i < runner->phase_count; i++)
        json_array_append_new(names, json_text(runner->phases[i].keys->key));
    json_t *in_effect =
        json_pack("{ss ss ss ss so si si so}", "class", runner->class, "device",
                  runner->on_gpu ? "gpu" : "cpu", "fleet_mode", runner->fleet_mode,
                  "distribute_strategy", runner->strategy, "selected_gpus",
                  json_text(strlist_join(runner->config->arena, &runner->gpus, ",")), "worker_num",
                  runner->workers, "server_num", runner->servers, "phases", names);
    json_object_update(json, in_effect);
    json_decref(in_effect);
    if (runner->engine != ENGINE_LOCAL_CLUSTER) {
        json_object_del(json, "worker_num");
        json_object_del(json, "server_num");
    }
    return json;
}

static json_t *describe_phase(const struct resolving *resolving, const struct phase *phase)
{
    json_t *json =
        describe_entry(resolving, phase->keys, json_pack("{sb}", "shuffle_filelist", false));
    json_object_set_new(json, "thread_num", json_integer(phase->threads));
    json_object_del(json, "dataset");
    if (phase->dataset)
        json_object_set_new(json, "dataset",
                            describe_entry(resolving, phase->dataset,
                                           json_pack("{si ss ss}", "padding", 0, "sparse_slots", "",
                                                     "dense_slots", "")));
    return json;
}

const char *resolved_text(const struct runner *runner, const struct file_set *file_set,
                          bool splits_data)
{
    const struct resolving resolving = {runner->config, file_set};
    json_t *phases = json_array(), *values = json_object();
    for (int i = 0; i < runner->phase_count; i++)
        json_array_append_new(phases, describe_phase(&resolving, &runner->phases[i]));
    flatten(&resolving, runner->config->root, "", add_member, values);
    return json_finish(json_pack("{si so so so ss sb}", "version", RESOLVED_VERSION, "runner",
                                 describe_runner(&resolving, runner), "phases", phases, "values",
                                 with_defaults(values, json_pack("{sb}", "debug", false)), "engine",
                                 runner_engine_name(runner), "splits_data", splits_data),
                       runner->config->arena);
}

struct showing {
    struct table table;
    const char *own_prefix; /* of the runner's keys */
};

static void add_row(const struct resolving *resolving, const char *name, const struct value *leaf,
                    void *context)
{
    struct showing *showing = context;
    struct arena *arena = resolving->config->arena;
    if (text_starts(name, "runner.") && !text_starts(name, showing->own_prefix))
        return;
    json_t *json = describe(resolving, leaf);
    const char *text =
        json_is_string(json) ? json_string_value(json) : value_python_text(arena, leaf);
    if (json_is_string(json) || json_is_array(json))
        text = table_masked(arena, leaf->key, text, json_is_array(json));
    table_set(&showing->table, name, text);
    json_decref(json);
}

void resolved_print(const struct runner *runner, const struct file_set *file_set)
{
    struct arena *arena = runner->config->arena;
    struct showing showing = {{arena, "paddlerec Global Envs"},
                              arena_printf(arena, "runner.%s.", runner->name)};
    flatten(&(struct resolving){runner->config, file_set}, runner->config->root, "", add_row,
            &showing);
    table_print(&showing.table, stdout);
}
