/* Keeps traffic between a job's nodes away from an HTTP proxy, by extending no_proxy. */
#pragma once

#include "base/env.h"

enum {
    /* So that the list fits in a variable, whatever their names. */
    MAX_EXEMPT_HOSTS = 480
};

bool proxy_is_set(const struct env *env);

/* If `inherited` names a proxy, sets no_proxy in `variables` so that traffic to `hosts` and to
 * loopback does not go through it. The frameworks speak HTTP between ranks in places. */
void proxy_exempt_hosts(struct env *variables, const struct env *inherited,
                        const struct strlist *hosts);
