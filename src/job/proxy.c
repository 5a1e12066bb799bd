#include "job/proxy.h"

#include "base/text.h"

bool proxy_is_set(const struct env *env)
{
    static const char *const names[] = {"http_proxy", "https_proxy", "all_proxy",
                                        "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"};
    for (size_t i = 0; i < COUNT_OF(names); i++)
        if (env_get_or(env, names[i], NULL))
            return true;
    return false;
}

static void add_once(struct arena *arena, struct strlist *list, const char *host)
{
    if (*host && strlist_find(list, host) < 0)
        strlist_add(arena, list, host);
}

static void extend_no_proxy(struct env *variables, const char *name, const char *exempt,
                            const struct strlist *hosts)
{
    if (text_equal(exempt, "*")) /* which means every host only while it stands alone */
        return;
    struct arena *arena = variables->arena;
    struct strlist given = strlist_split(arena, exempt, ',');
    struct strlist list = {0};
    for (int i = 0; i < given.count; i++)
        add_once(arena, &list, given.items[i]);
    add_once(arena, &list, "localhost");
    add_once(arena, &list, "127.0.0.1");
    for (int i = 0; i < hosts->count; i++)
        add_once(arena, &list, hosts->items[i]);
    env_set(variables, name, strlist_join(arena, &list, ","));
}

void proxy_exempt_hosts(struct env *variables, const struct env *inherited,
                        const struct strlist *hosts)
{
    if (!proxy_is_set(inherited))
        return;
    /* Programs prefer the lower-case name, so a new one must keep the other's entries. */
    const char *upper = env_get(inherited, "NO_PROXY");
    extend_no_proxy(variables, "no_proxy", env_get_or(inherited, "no_proxy", upper), hosts);
    if (upper)
        extend_no_proxy(variables, "NO_PROXY", upper, hosts);
}
