/* Confines the paths that clients save to and load from to the server's root and its checkpoint
 * directory. */
#pragma once

#include "ps/config/settings.h"

/* Both are absolute, with symbolic links resolved. */
struct path_policy {
    const char *root;
    const char *checkpoints; /* or NULL */
};

bool path_policy_init(struct path_policy *paths, struct arena *arena,
                      const struct ps_settings *settings, struct error *error);

/* Resolves a client's path. NULL if it leads outside both directories. A NULL `path` means the
 * checkpoint directory. */
const char *path_policy_resolve(const struct path_policy *paths, struct arena *arena,
                                const char *path, struct error *error);

/* The inverse: a client's path for a resolved one, which stays valid if the root is moved. */
const char *path_policy_relative(const struct path_policy *paths, const char *resolved);
