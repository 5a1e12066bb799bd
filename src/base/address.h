/* Host names and addresses. */
#pragma once

#include "base/alloc.h"

#include <stdbool.h>

enum {
    MAX_PORT = 65535
};

struct endpoint {
    const char *host;
    int port; /* -1 when none was given */
};

/* Reads "host", "host:port", "[v6 address]" or "[v6 address]:port". */
bool endpoint_parse(struct arena *arena, const char *text, struct endpoint *endpoint);
const char *endpoint_format(struct arena *arena, const char *host, int port);

/* Whether `text` has the shape of a host name or an IPv4 address. */
bool host_is_valid(const char *text);
bool host_is_valid_or_ipv6(const char *text);

const char *host_name(struct arena *arena);

/* The address of `host`, IPv4 if it has one. NULL if the look-up fails or takes two seconds. */
const char *host_resolve(struct arena *arena, const char *host);

/* Whether `host` stands for one of this machine's addresses. */
bool host_is_local(struct arena *arena, const char *host);

/* The IPv4 address of this machine's name if that is one of its own, else 127.0.0.1. */
const char *host_own_address(struct arena *arena);
