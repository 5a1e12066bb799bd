/* Where a server may save and load. */
#pragma once

#include "ps/config/settings.h"

/* Both are from the root of the file system, with links followed. */
struct places {
    const char *root;
    const char *checkpoints; /* or NULL */
};

bool places_find(struct places *places, struct arena *arena, const struct ps_settings *settings,
                 struct error *error);

/* Where a client's path leads, or NULL if that is outside both. NULL asks for the checkpoint
 * directory. */
const char *places_resolve(const struct places *places, struct arena *arena, const char *path,
                           struct error *error);

/* The path that leads to a resolved place, even if the root has been moved since. */
const char *places_name(const struct places *places, const char *place);
