#include "base/env.h"

#include "base/text.h"

#include <stdlib.h>
#include <string.h>

static size_t name_length(const char *entry)
{
    return (size_t)(strchrnul(entry, '=') - entry);
}

/* `name` may be a whole entry. */
static int position_of(const struct env *env, const char *name)
{
    size_t length = name_length(name);
    for (int i = 0; i < env->entries.count; i++) {
        const char *entry = env->entries.items[i];
        if (entry[0] == name[0] && strncmp(entry, name, length) == 0 && entry[length] == '=')
            return i;
    }
    return -1;
}

struct env env_from(struct arena *arena, char *const *entries)
{
    struct env env = {.arena = arena};
    for (; *entries; entries++)
        if (strchr(*entries, '='))
            strlist_add(arena, &env.entries, *entries);
    return env;
}

const char *env_get(const struct env *env, const char *name)
{
    int position = position_of(env, name);
    return position < 0 ? NULL : env_entry_value(env->entries.items[position]);
}

const char *env_get_or(const struct env *env, const char *name, const char *fallback)
{
    const char *value = env_get(env, name);
    return text_is_blank(value) ? fallback : value;
}

void env_set(struct env *env, const char *name, const char *value)
{
    const char *entry = arena_printf(env->arena, "%s=%s", name, value);
    int position = position_of(env, name);
    if (position < 0)
        strlist_add(env->arena, &env->entries, entry);
    else
        env->entries.items[position] = entry;
}

void env_set_int(struct env *env, const char *name, int value)
{
    env_set(env, name, arena_printf(env->arena, "%d", value));
}

void env_unset(struct env *env, const char *name)
{
    struct strlist *entries = &env->entries;
    for (int position; (position = position_of(env, name)) >= 0; entries->count--)
        memmove(entries->items + position, entries->items + position + 1,
                (size_t)(entries->count - position) * sizeof *entries->items);
}

struct env env_layer(struct arena *arena, const struct env *below, const struct env *above)
{
    int capacity = below->entries.count + above->entries.count + 1;
    struct env both = {.arena = arena, .entries.capacity = capacity};
    both.entries.items = arena_alloc(arena, (size_t)capacity, sizeof *both.entries.items);
    for (int i = 0; i < below->entries.count; i++)
        if (position_of(above, below->entries.items[i]) < 0)
            strlist_add(arena, &both.entries, below->entries.items[i]);
    for (int i = 0; i < above->entries.count; i++)
        strlist_add(arena, &both.entries, above->entries.items[i]);
    return both;
}

static int compare_names(const void *left, const void *right)
{
    const unsigned char *a = *(const unsigned char *const *)left;
    const unsigned char *b = *(const unsigned char *const *)right;
    while (*a == *b && *a != '=') {
        a++;
        b++;
    }
    return (*a == '=' ? 0 : *a) - (*b == '=' ? 0 : *b);
}

void env_sort(struct env *env)
{
    if (env->entries.count > 0)
        qsort(env->entries.items, (size_t)env->entries.count, sizeof(char *), compare_names);
}

const char *env_entry_name(struct arena *arena, const char *entry)
{
    return arena_strndup(arena, entry, name_length(entry));
}

const char *env_entry_value(const char *entry)
{
    return entry + name_length(entry) + 1;
}

bool has_url_credentials(const char *value)
{
    const char *authority = strstr(value, "://");
    return authority && strchr(authority, '@');
}

const char *env_entry_redacted(struct arena *arena, const char *entry)
{
    static const char *const secret_words[] = {"TOKEN",      "SECRET", "PASS",   "KEY",
                                               "CREDENTIAL", "AUTH",   "COOKIE", NULL};
    const char *name = env_entry_name(arena, entry);
    bool secret = text_has_any(name, secret_words) || text_ends(name, "_AK") ||
                  text_ends(name, "_SK") || text_ends(name, "_PSK") || text_ends(name, "_UGI") ||
                  has_url_credentials(env_entry_value(entry));
    return secret ? arena_printf(arena, "%s=***", name) : entry;
}
