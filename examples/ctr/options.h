/* The trainer's options, from the command line and from a submitted job's config.yaml. */
#pragma once

#include <longboat/config.h>

#include <stdbool.h>

enum {
    MAX_EPOCHS = 1000000,
    MAX_BATCH = 1000000,
    MAX_THREADS = 256,
    MAX_DIM = 1024,
    MAX_AMOUNT = 1000,
};

struct options {
    const char *train, *test, *sparse_slots, *dense_slots, *mode, *save;
    size_t epochs, batch_size, threads, dim;
    double learning_rate, l2;
    bool shows_progress;

    /* Only a configuration sets these. */
    lb_config *config;   /* which holds its texts, and is to be closed */
    const char *dataset; /* the name of `train` */
    const char *optimizer;
    const char *init, *checkpoints;
    int64_t checkpoint_interval;
    bool only_scores;
};

/* The command line overrides the configuration. Ends the program after --help, and on bad usage. */
struct options options_parse(int argc, char **argv);
