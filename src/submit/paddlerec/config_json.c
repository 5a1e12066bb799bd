#include "submit/paddlerec/config_json.h"

#include "base/array.h"
#include "base/text.h"
#include "submit/paddlerec/env_table.h"
#include "submit/paddlerec/uploads.h"
#include "submit/yaml/pyyaml.h"

#include <limits.h>

enum {
    CONFIG_JSON_VERSION = 1,
    DEFAULT_PRINT_INTERVAL = 20,
};

struct rec_resolver {
    const struct rec_config *config;
    const struct file_set *file_set;
};

static json_t *resolve_value(const struct rec_resolver *resolver, const struct value *value);

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static json_t *resolve_map(const struct rec_resolver *resolver, const struct value *map)
{
    json_t *json = json_object();
    for (int i = 0; i < map->count; i++)
        json_object_set_new(json, map->items[i]->key, resolve_value(resolver, map->items[i]));
    return json;
}

/* The engine takes "3" for a count and 2020 for a directory, and so must the job's processes. */
static enum value_kind expected_kind(const struct value *value)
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

/* NULL unless it is a count or a switch that was written as another type. */
static json_t *convert(struct arena *arena, const struct value *value, enum value_kind kind)
{
    int number;
    if (kind == value->kind)
        return NULL;
    if (kind == VALUE_INTEGER && text_to_int(value->text, -1, INT_MAX, &number))
        return json_integer(number);
    if (kind != VALUE_BOOLEAN)
        return NULL;
    const struct value holder = {.kind = VALUE_MAP, .items = &value, .count = 1};
    struct error error;
    struct fields fields = fields_read_yaml(&holder, arena, &error);
    bool is_on = false;
    field_bool(&fields, value->key, &is_on);
    return fields_ok(&fields) ? json_boolean(is_on) : NULL;
}

/* As in PaddleRec, nothing is substituted within a list. */
/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static json_t *resolve_value(const struct rec_resolver *resolver, const struct value *value)
{
    const struct rec_config *config = resolver->config;
    if (value->kind == VALUE_MAP)
        return resolve_map(resolver, value);
    enum value_kind kind = expected_kind(value);
    json_t *converted = convert(config->arena, value, kind);
    if (converted || kind != VALUE_STRING)
        return converted ? converted : value_json(value);
    if (text_equal(value->path, "workspace"))
        return json_text(rec_config_expand(config, config->workspace));
    if (text_equal(value->key, "command"))
        return json_text(rec_replace_workspace(config->arena, value->text, config->workspace));
    const char *text = rec_config_expand(config, value->text);
    bool is_path = rec_key_is_code(value->key) || text_equal(value->key, "data_path");
    return json_text(is_path ? rec_uploads_path(config->arena, resolver->file_set, text) : text);
}

/* The file's values under their dotted names. */
struct rec_leaves {
    struct strlist names;
    const struct value **values;
    int count;
};

/* NOLINTNEXTLINE(misc-no-recursion): the depth is bounded */
static void flatten(struct arena *arena, const struct value *map, const char *prefix,
                    struct rec_leaves *leaves)
{
    for (int i = 0; i < map->count; i++) {
        const struct value *value = map->items[i];
        const char *name = arena_printf(arena, "%s%s", prefix, value->key);
        if (value->kind == VALUE_MAP) {
            flatten(arena, value, arena_printf(arena, "%s.", name), leaves);
        } else if (rec_is_named_list(value)) {
            for (int j = 0; j < value->count; j++) {
                const char *element = value_get(value->items[j], "name")->text;
                flatten(arena, value->items[j], arena_printf(arena, "%s.%s.", name, element),
                        leaves);
            }
        } else {
            strlist_add(arena, &leaves->names, name);
            *ARRAY_ADD(arena, leaves->values, leaves->count) = value;
        }
    }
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

static json_t *resolve_entry(const struct rec_resolver *resolver, const struct value *entry,
                             json_t *defaults)
{
    json_t *json = resolve_map(resolver, entry);
    json_object_set_new(json, "name", json_text(entry->key)); /* with nothing substituted */
    return with_defaults(json, defaults);
}

static json_t *runner_to_json(const struct rec_resolver *resolver, const struct rec_runner *runner)
{
    json_t *json =
        resolve_entry(resolver, runner->keys,
                      json_pack("{si si si ss ss}", "epochs", 1, "print_interval",
                                DEFAULT_PRINT_INTERVAL, "save_checkpoint_interval", 1,
                                "init_model_path", "", "trainer_class", runner->trainer_class));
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

static json_t *phase_to_json(const struct rec_resolver *resolver, const struct rec_phase *phase)
{
    json_t *json =
        resolve_entry(resolver, phase->keys, json_pack("{sb}", "shuffle_filelist", false));
    json_object_set_new(json, "thread_num", json_integer(phase->threads));
    json_object_del(json, "dataset");
    if (phase->dataset)
        json_object_set_new(json, "dataset",
                            resolve_entry(resolver, phase->dataset,
                                          json_pack("{si ss ss}", "padding", 0, "sparse_slots", "",
                                                    "dense_slots", "")));
    return json;
}

const char *rec_config_json(const struct rec_runner *runner, const struct file_set *file_set,
                            bool splits_data)
{
    const struct rec_resolver resolver = {runner->config, file_set};
    json_t *phases = json_array(), *values = json_object();
    for (int i = 0; i < runner->phase_count; i++)
        json_array_append_new(phases, phase_to_json(&resolver, &runner->phases[i]));
    struct rec_leaves leaves = {0};
    flatten(runner->config->arena, runner->config->root, "", &leaves);
    for (int i = 0; i < leaves.count; i++)
        json_object_set_new(values, leaves.names.items[i],
                            resolve_value(&resolver, leaves.values[i]));
    return json_finish(json_pack("{si so so so ss sb}", "version", CONFIG_JSON_VERSION, "runner",
                                 runner_to_json(&resolver, runner), "phases", phases, "values",
                                 with_defaults(values, json_pack("{sb}", "debug", false)), "engine",
                                 rec_runner_engine_name(runner), "splits_data", splits_data),
                       runner->config->arena);
}

void rec_config_print(const struct rec_runner *runner, const struct file_set *file_set)
{
    struct arena *arena = runner->config->arena;
    struct env_table table = {.arena = arena, .title = "paddlerec Global Envs"};
    const char *own_prefix = arena_printf(arena, "runner.%s.", runner->name);
    struct rec_leaves leaves = {0};
    flatten(arena, runner->config->root, "", &leaves);
    for (int i = 0; i < leaves.count; i++) {
        const char *name = leaves.names.items[i];
        const struct value *leaf = leaves.values[i];
        if (text_starts(name, "runner.") && !text_starts(name, own_prefix))
            continue;
        json_t *json = resolve_value(&(struct rec_resolver){runner->config, file_set}, leaf);
        const char *text =
            json_is_string(json) ? json_string_value(json) : value_python_text(arena, leaf);
        if (json_is_string(json) || json_is_array(json))
            text = env_table_masked(arena, leaf->key, text, json_is_array(json));
        env_table_set(&table, name, text);
        json_decref(json);
    }
    env_table_print(&table, stdout);
}
