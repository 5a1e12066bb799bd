#include "configured.h"

#include "slots.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

static void check(lb_status status)
{
    if (status) {
        fprintf(stderr, "ctr-fm: %s\n", lb_last_error());
        exit(2);
    }
}

static _Noreturn void fail_invalid(const char *name, const char *wanted, unsigned long most)
{
    fprintf(stderr, "ctr-fm: in the configuration, %s needs %s to %lu\n", name, wanted, most);
    exit(2);
}

/* Empty text counts as absent, as it does in PaddleRec. */
static void read_text(const lb_config *section, const char *name, const char **text)
{
    const char *value = "";
    check(lb_config_text(section, name, &value));
    if (*value)
        *text = value;
}

static void read_count(const lb_config *section, const char *name, size_t *count, int64_t most)
{
    int64_t value = (int64_t)*count;
    check(lb_config_integer(section, name, &value));
    if (value < 1 || value > most)
        fail_invalid(name, "a whole number from 1", (unsigned long)most);
    *count = (size_t)value;
}

static void read_amount(const lb_config *section, const char *name, double *amount)
{
    check(lb_config_number(section, name, amount));
    if (*amount < 0 || *amount > MAX_AMOUNT)
        fail_invalid(name, "a number from 0", MAX_AMOUNT);
}

static void read_runner(struct options *options, const lb_config *runner)
{
    const char *class = "";
    read_text(runner, "class", &class);
    options->only_scores = strcasecmp(class, "infer") == 0;
    read_text(runner, "init_model_path", &options->init);
    if (options->only_scores)
        return;
    read_count(runner, "epochs", &options->epochs, MAX_EPOCHS);
    read_text(runner, "distribute_strategy", &options->mode);
    read_text(runner, "save_checkpoint_path", &options->checkpoints);
    check(lb_config_integer(runner, "save_checkpoint_interval", &options->checkpoint_interval));
}

static void read_test_path(struct options *options, const char *dataset)
{
    size_t size = strlen(dataset) + sizeof "dataset..data_path";
    char *name = allocate(size, 1);
    snprintf(name, size, "dataset.%s.data_path", dataset);
    read_text(options->config, name, &options->test);
    free(name);
    if (!options->test) {
        fprintf(stderr, "ctr-fm: test_dataset_name is '%s', and no dataset is\n", dataset);
        exit(2);
    }
}

static void read_phase(struct options *options, const lb_config *phase)
{
    read_count(phase, "thread_num", &options->threads, MAX_THREADS);
    read_text(phase, "dataset_name", &options->dataset);
    read_text(phase, "dataset.data_path", &options->train);
    read_text(phase, "dataset.sparse_slots", &options->sparse_slots);
    read_text(phase, "dataset.dense_slots", &options->dense_slots);
    read_count(phase, "dataset.batch_size", &options->batch_size, MAX_BATCH);
    const char *held_out = NULL;
    read_text(phase, options->only_scores ? "dataset_name" : "test_dataset_name", &held_out);
    if (held_out)
        read_test_path(options, held_out);
}

void configure(struct options *options)
{
    const char *path = getenv("LONGBOAT_CONFIG");
    if (!path || !*path)
        return;
    check(lb_config_open(&options->config, path));
    const lb_config *config = options->config;
    read_runner(options, lb_config_runner(config));
    read_phase(options, lb_config_phase(config, 0));
    if (lb_config_phase(config, 1)) {
        fputs("ctr-fm: it runs one phase, so name one in the runner's phases\n", stderr);
        exit(2);
    }
    read_text(config, "hyper_parameters.optimizer.class", &options->optimizer);
    read_amount(config, "hyper_parameters.optimizer.learning_rate", &options->learning_rate);
    read_count(config, "hyper_parameters.sparse_feature_dim", &options->dim, MAX_DIM);
    read_amount(config, "hyper_parameters.reg", &options->l2);
}
