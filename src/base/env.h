/* A set of environment variables, as "NAME=value" entries in an arena. */
#pragma once

#include "base/strlist.h"

#include <stdbool.h>

struct env {
    struct arena *arena;
    struct strlist entries;
};

/* `entries` ends with NULL. Its strings are not copied. */
struct env env_from(struct arena *arena, char *const *entries);

/* NULL when the variable is not set. */
const char *env_get(const struct env *env, const char *name);

/* `fallback` when the variable is not set or is blank. */
const char *env_get_or(const struct env *env, const char *name, const char *fallback);

void env_set(struct env *env, const char *name, const char *value);
void env_set_int(struct env *env, const char *name, int value);
void env_unset(struct env *env, const char *name);

/* All of `below` and `above`; where both have a variable, `above` wins. */
struct env env_layer(struct arena *arena, const struct env *below, const struct env *above);

void env_sort(struct env *env);

const char *env_entry_name(struct arena *arena, const char *entry);
const char *env_entry_value(const char *entry);

bool has_url_credentials(const char *value);
/* The entry as it may be shown or stored: what looks like a secret is masked. */
const char *env_entry_redacted(struct arena *arena, const char *entry);
