#include "submit/paddlerec/config.h"

#include "base/buffer.h"
#include "base/log.h"
#include "base/text.h"
#include "job/spec.h"

#include <limits.h>
#include <string.h>

enum {
    MAX_ENTRIES = 1000,
    MAX_NAME_BYTES = 255,
    MAX_THREADS = 4096,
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

bool rec_config_read(struct arena *arena, const struct value *root, struct rec_config *config,
                     struct error *error)
{
    const struct value *workspace = value_get(root, "workspace");
    if (!workspace && value_get(value_get(root, "runner"), "train_data_dir"))
        return value_fail(value_get(root, "runner"), error,
                          "this is a file of PaddleRec 2, which has no engine; submit its "
                          "trainer as a line, such as '-- run tools/trainer.py -m FILE'");
    if (!workspace)
        return fail_missing_key(root, "workspace", error);
    if (workspace->kind != VALUE_STRING || strlen(workspace->text) >= PATH_MAX)
        return value_fail(workspace, error, "expected a directory's path, such as \".\"");
    *config = (struct rec_config){.arena = arena, .root = root, .workspace = workspace->text};
    if (!check_list(root, "runner", true, error) || !check_list(root, "phase", true, error) ||
        !check_list(root, "dataset", false, error))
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

/* Fails because `name` is not among `entries`, and lists what is. `source` is the value that gave
 * the name, or NULL for --mode. */
static bool fail_unknown_name(struct arena *arena, const struct value *source, const char *name,
                              const struct value *entries, struct error *error)
{
    struct suggestion best = {0};
    struct strlist names = {0};
    for (int i = 0; i < entries->count; i++) {
        suggestion_consider(&best, name, entries->items[i]->key);
        strlist_add(arena, &names, entries->items[i]->key);
    }
    const char *all = names.count ? strlist_join(arena, &names, ", ") : "none";
    const char *advice = best.word ? arena_printf(arena, "did you mean '%s'?", best.word)
                                   : arena_printf(arena, "the file has %.300s", all);
    const char *message =
        arena_printf(arena, "no %s is named '%.60s'; %s", entries->key, name, advice);
    return source ? value_fail(source, error, "%s", message)
                  : fail_invalid(error, "--mode: %s", message);
}

bool rec_config_modes(const struct rec_config *config, const char *chosen, struct strlist *modes,
                      struct error *error)
{
    const struct value *mode = value_get(config->root, "mode");
    if (chosen) {
        strlist_add(config->arena, modes, chosen);
        if (!value_get(config->runners, chosen))
            return fail_unknown_name(config->arena, NULL, chosen, config->runners, error);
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
            return fail_unknown_name(config->arena, name, name->text, config->runners, error);
        strlist_add(config->arena, modes, name->text);
    }
    return true;
}

/* One runner */

/* `choices` are separated by commas. The result is spelled as it is there. */
static void read_choice(struct fields *fields, const char *key, const char *choices,
                        const char **choice)
{
    struct strlist names = strlist_split(fields->arena, choices, ',');
    int index = field_choice(fields, key, -1, names.items, names.count);
    if (index >= 0)
        *choice = names.items[index];
}

/* As field_require(), with a reason in the message. */
static void require_text(struct fields *fields, const char *key, const char *why)
{
    const char *text = NULL;
    field_text(fields, key, &text);
    if (!text && fields_ok(fields))
        value_error(fields->map, fields->error, "the key '%s' is missing; %s", key, why);
}

static bool set_gpus(struct rec_runner *runner, const struct strlist *words, struct error *error)
{
    struct arena *arena = runner->config->arena;
    const struct value *value = value_get(runner->keys, "selected_gpus");
    struct strlist pieces = strlist_split(arena, strlist_join(arena, words, ","), ',');
    for (int i = 0, number; i < pieces.count; i++) {
        if (!*pieces.items[i])
            continue;
        if (runner->on_gpu && (!text_to_int(pieces.items[i], 0, MAX_WORKERS, &number) ||
                               strlist_find(&runner->gpus, pieces.items[i]) >= 0))
            return value_fail(value, error,
                              "expected the numbers of different GPUs, such as \"0,1\"");
        strlist_add(arena, &runner->gpus, pieces.items[i]);
    }
    if (runner->gpus.count == 0)
        strlist_add(arena, &runner->gpus, "0");
    return true;
}

static bool read_class_and_devices(struct rec_runner *runner, struct error *error)
{
    const char *device = "cpu", *library = "nccl";
    struct strlist gpus = {0};
    struct fields fields = fields_read_yaml(runner->keys, runner->config->arena, error);
    require_text(&fields, "class", "it is train, infer, local_cluster_train or cluster_train");
    read_choice(&fields, "class", "train, infer, local_cluster_train, cluster_train",
                &runner->class);
    read_choice(&fields, "device", "cpu, gpu", &device);
    read_choice(&fields, "fleet_mode", "ps, pslib, collective", &runner->fleet_mode);
    read_choice(&fields, "collective_backend", "nccl, gloo", &library);
    read_choice(&fields, "distribute_strategy", "async, sync, half_async, geo", &runner->strategy);
    field_text(&fields, "trainer_class", &runner->trainer_class);
    field_words(&fields, "selected_gpus", &gpus);
    if (!fields_ok(&fields))
        return false;
    runner->on_gpu = text_equal(device, "gpu");
    runner->uses_gloo = text_equal(library, "gloo");
    return set_gpus(runner, &gpus, error);
}

static bool read_counts(struct rec_runner *runner, struct error *error)
{
    int unused = 0;
    struct fields fields = fields_read_yaml(runner->keys, runner->config->arena, error);
    field_int(&fields, "epochs", &unused, 0, INT_MAX);
    field_int(&fields, "print_interval", &unused, 0, INT_MAX);
    /* PaddleRec takes -1 for "never". */
    field_int(&fields, "save_checkpoint_interval", &unused, -1, INT_MAX);
    field_int(&fields, "save_inference_interval", &unused, -1, INT_MAX);
    field_int(&fields, "save_step_interval", &unused, -1, INT_MAX);
    if (runner->engine == ENGINE_LOCAL_CLUSTER) {
        field_int(&fields, "worker_num", &runner->workers, 1, MAX_WORKERS);
        field_int(&fields, "server_num", &runner->servers, runner->is_collective ? 0 : 1,
                  MAX_WORKERS);
    }
    return fields_ok(&fields);
}

/* In a local cluster the device decides the fleet mode, whatever was written. */
static void choose_local_fleet_mode(struct rec_runner *runner)
{
    bool wants_collective = text_equal(runner->fleet_mode, "collective");
    bool is_collective = runner->on_gpu || (wants_collective && runner->uses_gloo);
    if (wants_collective && !is_collective)
        log_warning("%s: on CPUs a local cluster has parameter servers; for a collective one, "
                    "add 'collective_backend: gloo'",
                    runner->name);
    runner->fleet_mode = is_collective ? "collective" : "ps";
}

static bool choose_engine(struct rec_runner *runner, struct error *error)
{
    if (runner->on_gpu && runner->gpus.count > 1 &&
        !text_equal(runner->class, "local_cluster_train")) {
        log_info("%s selects %d GPUs, and so runs as local_cluster_train, not as %s", runner->name,
                 runner->gpus.count, runner->class);
        runner->class = "local_cluster_train";
    }
    runner->infers = text_equal(runner->class, "infer");
    runner->engine = text_equal(runner->class, "cluster_train")         ? ENGINE_CLUSTER
                     : text_equal(runner->class, "local_cluster_train") ? ENGINE_LOCAL_CLUSTER
                                                                        : ENGINE_SINGLE;
    if (runner->engine == ENGINE_LOCAL_CLUSTER)
        choose_local_fleet_mode(runner);
    runner->is_collective = text_equal(runner->fleet_mode, "collective");
    if (!runner->is_collective || runner->on_gpu || runner->uses_gloo)
        return true;
    return value_fail(value_get(runner->keys, "fleet_mode"), error,
                      "collective mode needs a GPU; add 'device: gpu', or 'collective_backend: "
                      "gloo' to run it on CPUs");
}

static bool add_phase(struct rec_runner *runner, const struct value *keys, struct error *error)
{
    const struct rec_config *config = runner->config;
    struct rec_phase *phase = &runner->phases[runner->phase_count++];
    *phase = (struct rec_phase){.keys = keys, .threads = 1};
    const char *dataset = NULL;
    struct fields fields = fields_read_yaml(keys, config->arena, error);
    field_int(&fields, "thread_num", &phase->threads, 1, MAX_THREADS);
    field_text(&fields, "model", &(const char *){NULL});
    field_bool(&fields, "shuffle_filelist", &(bool){false});
    field_text(&fields, "dataset_name", &dataset);
    if (!fields_ok(&fields))
        return false;
    if (phase->threads > runner->max_threads)
        runner->max_threads = phase->threads;
    if (!dataset || config->datasets->count == 0)
        return true;

    phase->dataset = value_get(config->datasets, dataset);
    if (!phase->dataset)
        return fail_unknown_name(config->arena, value_get(keys, "dataset_name"), dataset,
                                 config->datasets, error);
    fields = fields_read_yaml(phase->dataset, config->arena, error);
    require_text(&fields, "data_path", "it names the directory of the data files");
    field_int(&fields, "batch_size", &(int){0}, 1, INT_MAX);
    return fields_ok(&fields);
}

/* PaddleRec looks for names within a string, so "a, b" chooses both. */
static bool read_phase_names(const struct rec_config *config, const struct value *wanted,
                             struct strlist *names, struct error *error)
{
    bool is_list = wanted->kind == VALUE_LIST;
    for (int i = 0; is_list && i < wanted->count; i++)
        strlist_add(config->arena, names, wanted->items[i]->text);
    if (value_get(config->phases, wanted->text))
        strlist_add(config->arena, names, wanted->text);
    else if (!is_list)
        *names = strlist_split(config->arena, wanted->text, strchr(wanted->text, ',') ? ',' : ' ');
    for (int i = 0; i < names->count; i++)
        if (!value_get(config->phases, names->items[i]))
            return fail_unknown_name(config->arena, is_list ? wanted->items[i] : wanted,
                                     names->items[i], config->phases, error);
    return true;
}

static bool read_phases(struct rec_runner *runner, struct error *error)
{
    const struct rec_config *config = runner->config;
    const struct value *wanted = value_get(runner->keys, "phases"), *all = config->phases;
    struct strlist names = {0};
    if (wanted && !read_phase_names(config, wanted, &names, error))
        return false;
    runner->phases = arena_alloc(config->arena, (size_t)all->count, sizeof *runner->phases);
    for (int i = 0; i < all->count; i++)
        if ((!wanted || strlist_find(&names, all->items[i]->key) >= 0) &&
            !add_phase(runner, all->items[i], error))
            return false;
    if (runner->phase_count <= 0)
        return value_fail(wanted ? wanted : value_get(config->root, "phase"), error,
                          "a runner needs at least one phase");
    bool has_data = false;
    for (int i = 0; i < runner->phase_count; i++)
        has_data |= runner->phases[i].dataset != NULL;
    if (!has_data && runner->engine == ENGINE_LOCAL_CLUSTER)
        return value_fail(runner->phases[0].keys, error,
                          "a local cluster needs data to split; "
                          "give this phase a dataset_name that is in the list 'dataset'");
    return true;
}

/* The key may be the user's own, so anything but a map reads as empty. */
static struct fields optimizer_fields(const struct rec_config *config, struct error *error)
{
    const struct value *map = value_get(value_get(config->root, "hyper_parameters"), "optimizer");
    return fields_read_yaml(map && map->kind == VALUE_MAP ? map : NULL, config->arena, error);
}

/* Other keys are allowed, so one that is nearly among these gets only a warning. */
static void warn_of_typos(const struct value *keys)
{
    static const char *const known[] = {
        "command",    "collective_backend", "device", "distribute_strategy",
        "epochs",     "fleet_mode",         "phases", "selected_gpus",
        "server_num", "worker_num"};
    for (int i = 0; i < keys->count; i++) {
        const struct value *value = keys->items[i];
        struct suggestion best = {0};
        for (size_t j = 0; j < COUNT_OF(known); j++)
            suggestion_consider(&best, value->key, known[j]);
        if (best.word && !text_equal(best.word, value->key) && !value_get(keys, best.word))
            log_warning("warning: %s:%d: %s is not a key that Longboat reads; did you mean '%s'?",
                        value->file, value->line, value->key, best.word);
    }
}

bool rec_runner_read(const struct rec_config *config, const char *name, struct rec_runner *runner,
                     struct error *error)
{
    *runner = (struct rec_runner){
        .config = config,
        .keys = value_get(config->runners, name),
        .name = name,
        .fleet_mode = "ps",
        .strategy = "async",
        .trainer_class = "GeneralTrainer",
        .workers = 1,
        .servers = 1,
    };
    warn_of_typos(runner->keys);
    if (!read_class_and_devices(runner, error) || !choose_engine(runner, error) ||
        !read_counts(runner, error))
        return false;
    if (runner->engine == ENGINE_LOCAL_CLUSTER && runner->on_gpu)
        runner->workers = runner->gpus.count;
    if (!read_phases(runner, error))
        return false;
    struct fields optimizer = optimizer_fields(config, error);
    /* PaddleRec fails on a blank rate, which the reader would take for a missing one. */
    if (value_get(optimizer.map, "learning_rate") && !field_has(&optimizer, "learning_rate"))
        field_fail(&optimizer, "learning_rate", "a number");
    field_double(&optimizer, "learning_rate", &(double){0});
    return fields_ok(&optimizer);
}

bool rec_runner_check_for_trainer(const struct rec_runner *runner, struct error *error)
{
    static const char why[] = "PaddleRec's trainer needs it";
    const struct rec_config *config = runner->config;
    struct fields fields = fields_read_yaml(runner->keys, config->arena, error);
    if (!runner->infers)
        require_text(&fields, "epochs", why);
    for (int i = 0; i < runner->phase_count && fields_ok(&fields); i++) {
        fields = fields_read_yaml(runner->phases[i].keys, config->arena, error);
        require_text(&fields, "model", why);
        require_text(&fields, "dataset_name", why);
        const struct value *name = field_yaml(&fields, "dataset_name");
        if (fields_ok(&fields) && !runner->phases[i].dataset)
            return fail_unknown_name(config->arena, name, name->text, config->datasets, error);
    }
    if (!fields_ok(&fields))
        return false;
    fields = optimizer_fields(config, error);
    read_choice(&fields, "class", "SGD, Adam, Adagrad", &(const char *){NULL});
    return fields_ok(&fields);
}

const struct value *rec_runner_new_dataset(const struct rec_runner *runner, int phase)
{
    for (int i = 0; i < phase; i++)
        if (runner->phases[i].dataset == runner->phases[phase].dataset)
            return NULL;
    return runner->phases[phase].dataset;
}

const char *rec_runner_engine_name(const struct rec_runner *runner)
{
    static const char *const names[] = {"single", "local_cluster", "cluster"};
    return names[runner->engine];
}

const char *rec_runner_fleet_mode(const struct rec_runner *runner)
{
    return runner->is_collective                  ? "COLLECTIVE"
           : text_equal(runner->fleet_mode, "ps") ? "PS"
                                                  : "PSLIB";
}
