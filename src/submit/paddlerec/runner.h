/* One runner of a config.yaml, validated and with its defaults, and the engine that it selects. */
#pragma once

#include "submit/paddlerec/config.h"

enum rec_engine {
    ENGINE_SINGLE,        /* one process on this machine */
    ENGINE_LOCAL_CLUSTER, /* several on this machine */
    ENGINE_CLUSTER,       /* submitted to a back end */
};

struct rec_phase {
    const struct value *keys;
    const struct value *dataset; /* or NULL */
    int threads;
};

struct rec_runner {
    const struct rec_config *config;
    const struct value *keys;
    const char *name;
    enum rec_engine engine;
    bool infers, on_gpu;
    bool is_collective, uses_gloo;
    const char *class, *fleet_mode; /* in lower case, as they take effect */
    const char *strategy, *trainer_class;
    struct strlist gpus;
    int workers, servers; /* of a local cluster */

    struct rec_phase *phases; /* the chosen ones, in the order of the file's list */
    int phase_count;
    int max_threads;
};

/* `name` must be that of one of the config's runners. */
bool rec_runner_read(const struct rec_config *config, const char *name, struct rec_runner *runner,
                     struct error *error);

/* Checks the keys that PaddleRec's trainer needs, and a user's own command may do without. */
bool rec_runner_check_for_trainer(const struct rec_runner *runner, struct error *error);

/* The dataset of a phase, or NULL if it has none or an earlier phase has it too. */
const struct value *rec_runner_new_dataset(const struct rec_runner *runner, int phase);

const char *rec_runner_engine_name(const struct rec_runner *runner);
/* In upper case, as the cluster engines export it. */
const char *rec_runner_fleet_mode(const struct rec_runner *runner);
