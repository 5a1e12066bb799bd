#include "options.h"

#include "configured.h"

#include <getopt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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

static size_t count_up_to(unsigned long most, const char *name)
{
    char *end;
    unsigned long count = strtoul(optarg, &end, 10);
    char wanted[64];
    snprintf(wanted, sizeof wanted, "a whole number from 1 to %lu", most);
    if (*end || count < 1 || count > most)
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
    int place = 0;
    while ((letter = getopt_long(argc, argv, "", names, &place)) != -1 && letter != '?')
        set(&options, &names[place]);
    if (letter == '?' || optind < argc || !options.train) {
        fputs(usage, stderr);
        exit(2);
    }
    return options;
}
