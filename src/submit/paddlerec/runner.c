#include "submit/paddlerec/runner.h"

#include "base/log.h"
#include "base/text.h"
#include "job/spec.h"

#include <limits.h>
#include <string.h>

enum {
    MAX_THREADS = 4096
};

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
        return rec_fail_unknown_name(value_get(keys, "dataset_name"), dataset, config->datasets,
                                     error);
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
            return rec_fail_unknown_name(is_list ? wanted->items[i] : wanted, names->items[i],
                                         config->phases, error);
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
    return true;
}

static bool check_local_data(const struct rec_runner *runner, struct error *error)
{
    for (int i = 0; i < runner->phase_count; i++)
        if (runner->phases[i].dataset)
            return true;
    if (runner->engine == ENGINE_LOCAL_CLUSTER)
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
    if (!read_phases(runner, error) || !check_local_data(runner, error))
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
            return rec_fail_unknown_name(name, name->text, config->datasets, error);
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
