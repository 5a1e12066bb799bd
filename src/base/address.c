#include "base/address.h"

#include "base/log.h"
#include "base/net/lookup.h"
#include "base/text.h"

#include <ctype.h>
#include <limits.h>
#include <string.h>
#include <unistd.h>

enum {
    MAX_HOST_LENGTH = 253,
    LOOKUP_TIMEOUT = 2000,
};

static bool has_only_host_characters(const char *text, const char *punctuation)
{
    for (const char *at = text; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr(punctuation, *at))
            return false;
    return *text && strlen(text) <= MAX_HOST_LENGTH;
}

bool host_is_valid(const char *text)
{
    return has_only_host_characters(text, "._-");
}

bool host_is_valid_or_ipv6(const char *text)
{
    return has_only_host_characters(text, "._-:%") && (!strchr(text, ':') || ip_is_numeric(text));
}

bool endpoint_parse(struct arena *arena, const char *text, struct endpoint *endpoint)
{
    char *host = text_trim(arena_strdup(arena, text));
    char *colon = text_ends(host, "]") ? NULL : strrchr(host, ':');
    endpoint->port = -1;
    if (colon) {
        *colon = '\0';
        if (!text_to_int(colon + 1, 0, MAX_PORT, &endpoint->port))
            return false;
    }
    if (*host == '[' && text_ends(host, "]")) {
        host[strlen(host) - 1] = '\0';
        host++;
    }
    endpoint->host = host;
    return has_only_host_characters(host, "._-:%");
}

const char *host_name(struct arena *arena)
{
    char name[HOST_NAME_MAX + 1] = "";
    gethostname(name, sizeof name - 1);
    return arena_strdup(arena, *name ? name : "localhost");
}

const char *endpoint_format(struct arena *arena, const char *host, int port)
{
    return arena_printf(arena, strchr(host, ':') ? "[%s]:%d" : "%s:%d", host, port);
}

const char *host_resolve(struct arena *arena, const char *host)
{
    struct addresses found;
    if (!lookup_wait(host, LOOKUP_TIMEOUT, &found))
        log_warning("no answer when looking up the address of %s; going on without it", host);
    return found.count ? arena_strdup(arena, found.items[0].text) : NULL;
}

bool host_is_local(struct arena *arena, const char *host)
{
    const char *address = host_resolve(arena, host);
    return address && ip_is_local(address);
}

const char *host_own_address(struct arena *arena)
{
    const char *address = host_resolve(arena, host_name(arena));
    return address && host_is_valid(address) && ip_is_local(address) ? address : "127.0.0.1";
}
