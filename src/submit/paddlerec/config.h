/* PaddleRec's config.yaml: its workspace, and its lists of runners, phases and datasets. */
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

/* Fails because `name` is not among `entries`, and lists what is. `source` is the value that gave
 * the name, or NULL for --mode. */
bool rec_fail_unknown_name(const struct value *source, const char *name,
                           const struct value *entries, struct error *error);
