/* PaddleRec's config.yaml: its workspace, its lists of runners, phases and datasets, and each
 * runner with its defaults and the engine that it selects. */
#pragma once

#include "submit/yaml/document.h"

#define WORKSPACE_PLACEHOLDER "{workspace}"

struct rec_config {
    struct arena *arena;
    const struct value *root;
    /* The three lists as maps by name. Elements that share a name are merged. */
    const struct value *runners, *phases, *datasets;
    const char *workspace;
    const char *package_base; /* the directory of PaddleRec's package, if the file refers to it */
};

/* Validates the file's structure. A runner's own keys are checked by rec_runner_read(). */
bool rec_config_read(struct arena *arena, const struct value *root, struct rec_config *config,
                     struct error *error);

/* The names of the runners to run: `chosen` if that is not NULL, else those of the key `mode`. */
bool rec_config_modes(const struct rec_config *config, const char *chosen, struct strlist *modes,
                      struct error *error);

/* Whether it is a list whose elements PaddleRec addresses by name, as in "runner.fit.epochs". */
bool rec_is_named_list(const struct value *value);

/* Replaces each WORKSPACE_PLACEHOLDER. */
const char *rec_replace_workspace(struct arena *arena, const char *text, const char *workspace);
/* That, and turns backslashes into slashes, as PaddleRec does with every string. */
const char *rec_config_expand(const struct rec_config *config, const char *text);
/* The same for a key's value. NULL if it is missing, empty or not a scalar. */
const char *rec_config_path(const struct rec_config *config, const struct value *map,
                            const char *key);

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
