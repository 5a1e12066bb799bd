#include "options.h"

#include "slots.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static const char usage[] =
    "usage: ctr-fm --train PATH [OPTION...]\n"
    "Trains a factorisation machine on slot files, alone or under `longboat run`.\n"
    "Under `longboat submit`, config.yaml gives what the options leave out.\n\n"
    "  --train PATH         a file or a directory\n"
    "  --test PATH          held-out samples, whose AUC is printed\n"
    "  --sparse-slots LIST  such as 'click user ad', the label first (the first sample's)\n"
    "  --dense-slots LIST   such as 'price:1 history:13' (none)\n"
    "  --epochs N           (4)\n"
    "  --batch-size N       samples in a thread's step (128)\n"
    "  --threads N          in each worker (2)\n"
    "  --dim N              factors of a feature (8)\n"
    "  --learning-rate X    of AdaGrad (0.05)\n"
    "  --l2 X               penalty on the factors (0.01)\n"
    "  --mode MODE          async, half_async, sync or geo (async)\n"
    "  --save PATH          write a checkpoint at the end\n"
    "  --progress           keep a progress line up to date\n";

static const struct option names[] = {
    {"train", required_argument, NULL, 't'},
    {"test", required_argument, NULL, 'T'},
    {"sparse-slots", required_argument, NULL, 's'},
    {"dense-slots", required_argument, NULL, 'D'},
    {"epochs", required_argument, NULL, 'e'},
    {"batch-size", required_argument, NULL, 'b'},
    {"threads", required_argument, NULL, 'j'},
    {"dim", required_argument, NULL, 'd'},
    {"learning-rate", required_argument, NULL, 'r'},
    {"l2", required_argument, NULL, 'l'},
    {"mode", required_argument, NULL, 'm'},
    {"save", required_argument, NULL, 'S'},
    {"progress", no_argument, NULL, 'p'},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static _Noreturn void fail_invalid(const char *name, const char *wanted)
{
    fprintf(stderr, "ctr-fm: --%s needs %s, not '%s'\n", name, wanted, optarg);
    exit(2);
}

static size_t count_up_to(unsigned long max, const char *name)
{
    char *end;
    unsigned long count = strtoul(optarg, &end, 10);
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from 1 to %lu", max);
    if (*end || count < 1 || count > max)
        fail_invalid(name, wanted);
    return count;
}

static double amount(const char *name)
{
    char *end;
    double number = strtod(optarg, &end);
    if (end == optarg || *end || !(number >= 0 && number <= MAX_AMOUNT))
        fail_invalid(name, "a number from 0 to 1000");
    return number;
}

static const char *mode(const char *name)
{
    static const char *const modes[] = {"async", "half_async", "sync", "geo"};
    for (size_t i = 0; i < sizeof modes / sizeof *modes; i++)
        if (strcmp(optarg, modes[i]) == 0)
            return optarg;
    fail_invalid(name, "async, half_async, sync or geo");
}

static void set(struct options *options, const struct option *option)
{
    switch (option->val) {
    case 't':
        options->train = optarg;
        options->dataset = NULL;
        break;
    case 'T':
        options->test = optarg;
        break;
    case 's':
        options->sparse_slots = optarg;
        break;
    case 'D':
        options->dense_slots = optarg;
        break;
    case 'e':
        options->epochs = count_up_to(MAX_EPOCHS, option->name);
        break;
    case 'b':
        options->batch_size = count_up_to(MAX_BATCH, option->name);
        break;
    case 'j':
        options->threads = count_up_to(MAX_THREADS, option->name);
        break;
    case 'd':
        options->dim = count_up_to(MAX_DIM, option->name);
        break;
    case 'r':
        options->learning_rate = amount(option->name);
        break;
    case 'l':
        options->l2 = amount(option->name);
        break;
    case 'm':
        options->mode = mode(option->name);
        break;
    case 'S':
        options->save = optarg;
        break;
    case 'p':
        options->shows_progress = true;
        break;
    default:
        fputs(usage, stdout);
        exit(0);
    }
}

static void check(lb_status status)
{
    if (status) {
        fprintf(stderr, "ctr-fm: %s\n", lb_last_error());
        exit(2);
    }
}

static _Noreturn void fail_invalid_key(const char *name, const char *wanted, unsigned long max)
{
    fprintf(stderr, "ctr-fm: in the configuration, %s needs %s to %lu\n", name, wanted, max);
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

static void read_count(const lb_config *section, const char *name, size_t *count, int64_t max)
{
    int64_t value = (int64_t)*count;
    check(lb_config_integer(section, name, &value));
    if (value < 1 || value > max)
        fail_invalid_key(name, "a whole number from 1", (unsigned long)max);
    *count = (size_t)value;
}

static void read_amount(const lb_config *section, const char *name, double *amount)
{
    check(lb_config_number(section, name, amount));
    if (*amount < 0 || *amount > MAX_AMOUNT)
        fail_invalid_key(name, "a number from 0", MAX_AMOUNT);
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

/* Reads config.yaml in a job that `longboat submit` started, and does nothing in any other. */
static void configure(struct options *options)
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

struct options options_parse(int argc, char **argv)
{
    struct options options = {.dense_slots = "",
                              .mode = "async",
                              .epochs = 4,
                              .batch_size = 128,
                              .threads = 2,
                              .dim = 8,
                              .learning_rate = 0.05,
                              .l2 = 0.01,
                              .optimizer = "Adagrad",
                              .checkpoint_interval = 1};
    configure(&options);
    int letter;
    int index = 0;
    while ((letter = getopt_long(argc, argv, "", names, &index)) != -1 && letter != '?')
        set(&options, &names[index]);
    if (letter == '?' || optind < argc || !options.train) {
        fputs(usage, stderr);
        exit(2);
    }
    return options;
}
