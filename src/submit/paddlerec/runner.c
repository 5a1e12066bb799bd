#include "submit/paddlerec/runner.h"

#include "base/log.h"
#include "base/text.h"
#include "job/spec.h"
#include "submit/settings.h"

#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum {
    MAX_THREADS = 4096
};

/* `choices` are joined by ", ". The result is spelt as it is there. */
static bool read_choice(struct arena *arena, const struct value *map, const char *key,
                        const char *choices, const char **choice, struct error *error)
{
    const char *text = NULL;
    if (!setting_text(map, key, &text, error))
        return false;
    struct strlist names = strlist_split(arena, choices, ',');
    for (int i = 0; text && i < names.count; i++)
        if (strcasecmp(text, names.items[i]) == 0)
            return *choice = names.items[i], true;
    return !text || value_refuse(value_get(map, key), error, "expected one of %s, not '%.60s'",
                                 choices, text);
}

static bool require(const struct value *map, const char *key, const char *why, struct error *error)
{
    const char *text = NULL;
    return setting_text(map, key, &text, error) &&
           (text || value_refuse(map, error, "the key '%s' is missing; %s", key, why));
}

static bool read_gpus(struct runner *runner, struct error *error)
{
    struct arena *arena = runner->config->arena;
    const struct value *value = value_get(runner->keys, "selected_gpus");
    struct strlist words = {0};
    if (!setting_words(arena, runner->keys, "selected_gpus", &words, error))
        return false;
    struct strlist pieces = strlist_split(arena, strlist_join(arena, &words, ","), ',');
    for (int i = 0, number; i < pieces.count; i++) {
        if (!*pieces.items[i])
            continue;
        if (runner->on_gpu && (!text_to_int(pieces.items[i], 0, MAX_WORKERS, &number) ||
                               strlist_find(&runner->gpus, pieces.items[i]) >= 0))
            return value_refuse(value, error,
                                "expected the numbers of different GPUs, such as \"0,1\"");
        strlist_add(arena, &runner->gpus, pieces.items[i]);
    }
    if (runner->gpus.count == 0)
        strlist_add(arena, &runner->gpus, "0");
    return true;
}

static bool read_kind(struct runner *runner, struct error *error)
{
    struct arena *arena = runner->config->arena;
    const struct value *keys = runner->keys;
    const char *device = "cpu", *library = "nccl";
    bool is_read =
        require(keys, "class", "it is train, infer, local_cluster_train or cluster_train", error) &&
        read_choice(arena, keys, "class", "train, infer, local_cluster_train, cluster_train",
                    &runner->class, error) &&
        read_choice(arena, keys, "device", "cpu, gpu", &device, error) &&
        read_choice(arena, keys, "fleet_mode", "ps, pslib, collective", &runner->fleet_mode,
                    error) &&
        read_choice(arena, keys, "collective_backend", "nccl, gloo", &library, error) &&
        read_choice(arena, keys, "distribute_strategy", "async, sync, half_async, geo",
                    &runner->strategy, error) &&
        setting_text(keys, "trainer_class", &runner->trainer_class, error);
    runner->on_gpu = text_equal(device, "gpu");
    runner->uses_gloo = text_equal(library, "gloo");
    return is_read && read_gpus(runner, error);
}

static bool check_numbers(struct runner *runner, struct error *error)
{
    static const char *const counts[] = {"epochs", "print_interval", "save_checkpoint_interval",
                                         "save_inference_interval", "save_step_interval"};
    const struct value *keys = runner->keys;
    /* PaddleRec takes an interval of -1 for "never". */
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        if (!setting_int(keys, counts[i], text_starts(counts[i], "save") ? -1 : 0, INT_MAX,
                         &(int){0}, error))
            return false;
    return runner->engine != ENGINE_LOCAL_CLUSTER ||
           (setting_int(keys, "worker_num", 1, MAX_WORKERS, &runner->workers, error) &&
            setting_int(keys, "server_num", runner->is_collective ? 0 : 1, MAX_WORKERS,
                        &runner->servers, error));
}

/* In a local cluster the device decides the fleet mode, whatever was written. */
static void choose_local_fleet_mode(struct runner *runner)
{
    bool wants_collective = text_equal(runner->fleet_mode, "collective");
    bool is_collective = runner->on_gpu || (wants_collective && runner->uses_gloo);
    if (wants_collective && !is_collective)
        log_warning("%s: on CPUs a local cluster has parameter servers; for a collective one, "
                    "add 'collective_backend: gloo'",
                    runner->name);
    runner->fleet_mode = is_collective ? "collective" : "ps";
}

static bool choose_engine(struct runner *runner, struct error *error)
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
    return !runner->is_collective || runner->on_gpu || runner->uses_gloo ||
           value_refuse(value_get(runner->keys, "fleet_mode"), error,
                        "collective mode needs a GPU; add 'device: gpu', or 'collective_backend: "
                        "gloo' to run it on CPUs");
}

static bool read_dataset(const struct runner *runner, struct phase *phase, struct error *error)
{
    const struct config *config = runner->config;
    const char *name = NULL;
    if (!setting_text(phase->keys, "dataset_name", &name, error))
        return false;
    phase->dataset = name ? value_get(config->datasets, name) : NULL;
    if (!phase->dataset)
        return !name || config->datasets->count == 0 ||
               config_refuse_name(value_get(phase->keys, "dataset_name"), name, config->datasets,
                                  error);
    return require(phase->dataset, "data_path", "it names the directory of the data files",
                   error) &&
           setting_int(phase->dataset, "batch_size", 1, INT_MAX, &(int){0}, error);
}

static bool add_phase(struct runner *runner, const struct value *keys, struct error *error)
{
    struct phase *phase = &runner->phases[runner->phase_count++];
    *phase = (struct phase){.keys = keys, .threads = 1};
    if (!setting_int(keys, "thread_num", 1, MAX_THREADS, &phase->threads, error))
        return false;
    runner->most_threads =
        phase->threads > runner->most_threads ? phase->threads : runner->most_threads;
    return setting_text(keys, "model", &(const char *){NULL}, error) &&
           setting_switch(keys, "shuffle_filelist", &(bool){false}, error) &&
           read_dataset(runner, phase, error);
}

/* PaddleRec looks for names within a string, so "a, b" has always chosen both. */
static bool read_phase_names(const struct config *config, const struct value *wanted,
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
            return config_refuse_name(is_list ? wanted->items[i] : wanted, names->items[i],
                                      config->phases, error);
    return true;
}

static bool read_phases(struct runner *runner, struct error *error)
{
    const struct config *config = runner->config;
    const struct value *wanted = value_get(runner->keys, "phases"), *all = config->phases;
    struct strlist names = {0};
    if (wanted && !read_phase_names(config, wanted, &names, error))
        return false;
    runner->phases = arena_alloc(config->arena, (size_t)all->count, sizeof *runner->phases);
    for (int i = 0; i < all->count; i++)
        if ((!wanted || strlist_find(&names, all->items[i]->key) >= 0) &&
            !add_phase(runner, all->items[i], error))
            return false;
    return runner->phase_count > 0 ||
           value_refuse(wanted ? wanted : value_get(config->root, "phase"), error,
                        "a runner needs at least one phase");
}

static bool check_local_data(const struct runner *runner, struct error *error)
{
    for (int i = 0; i < runner->phase_count; i++)
        if (runner->phases[i].dataset)
            return true;
    return runner->engine != ENGINE_LOCAL_CLUSTER ||
           value_refuse(runner->phases[0].keys, error,
                        "a local cluster needs data to share out; "
                        "give this phase a dataset_name that is in the list 'dataset'");
}

static const struct value *optimizer_of(const struct config *config)
{
    return value_get(value_get(config->root, "hyper_parameters"), "optimizer");
}

static bool check_learning_rate(const struct config *config, struct error *error)
{
    const struct value *rate = value_get(optimizer_of(config), "learning_rate");
    char *end;
    return !rate || rate->kind == VALUE_INTEGER || rate->kind == VALUE_FLOAT ||
           (*rate->text && isfinite(strtod(rate->text, &end)) && text_is_blank(end)) ||
           value_refuse(rate, error, "expected a number, such as 0.001 or 1e-3");
}

/* Other keys are allowed, so one that is nearly among these gets only a warning. */
static void warn_of_near_misses(const struct value *keys)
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

bool runner_read(const struct config *config, const char *name, struct runner *runner,
                 struct error *error)
{
    *runner = (struct runner){
        .config = config,
        .keys = value_get(config->runners, name),
        .name = name,
        .fleet_mode = "ps",
        .strategy = "async",
        .trainer_class = "GeneralTrainer",
        .workers = 1,
        .servers = 1,
    };
    warn_of_near_misses(runner->keys);
    if (!read_kind(runner, error) || !choose_engine(runner, error) || !check_numbers(runner, error))
        return false;
    if (runner->engine == ENGINE_LOCAL_CLUSTER && runner->on_gpu)
        runner->workers = runner->gpus.count;
    return read_phases(runner, error) && check_local_data(runner, error) &&
           check_learning_rate(config, error);
}

bool runner_check_for_trainer(const struct runner *runner, struct error *error)
{
    static const char *const why = "PaddleRec's trainer needs it";
    const struct config *config = runner->config;
    if (!runner->infers && !require(runner->keys, "epochs", why, error))
        return false;
    for (int i = 0; i < runner->phase_count; i++) {
        const struct value *phase = runner->phases[i].keys,
                           *name = value_get(phase, "dataset_name");
        if (!require(phase, "model", why, error) || !require(phase, "dataset_name", why, error))
            return false;
        if (!runner->phases[i].dataset)
            return config_refuse_name(name, name->text, config->datasets, error);
    }
    return read_choice(config->arena, optimizer_of(config), "class", "SGD, Adam, Adagrad",
                       &(const char *){NULL}, error);
}

const struct value *runner_new_dataset(const struct runner *runner, int place)
{
    for (int i = 0; i < place; i++)
        if (runner->phases[i].dataset == runner->phases[place].dataset)
            return NULL;
    return runner->phases[place].dataset;
}

const char *runner_engine_name(const struct runner *runner)
{
    static const char *const names[] = {"single", "local_cluster", "cluster"};
    return names[runner->engine];
}

const char *runner_fleet_mode(const struct runner *runner)
{
    return runner->is_collective                  ? "COLLECTIVE"
           : text_equal(runner->fleet_mode, "ps") ? "PS"
                                                  : "PSLIB";
}

const char *runner_device(const struct runner *runner)
{
    return runner->on_gpu ? "GPU" : "CPU";
}
