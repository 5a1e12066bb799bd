/* Host names and addresses. */
#pragma once

#include "base/alloc.h"

#include <stdbool.h>

enum {
    LARGEST_PORT = 65535
};

struct endpoint {
    const char *host;
    int port; /* -1 when none was given */
};

/* Reads "host", "host:port", "[v6 address]" or "[v6 address]:port". */
bool endpoint_parse(struct arena *arena, const char *text, struct endpoint *endpoint);

/* Whether `text` has the shape of a host name or an IPv4 address. */
bool host_is_valid(const char *text);

const char *host_name(struct arena *arena);

/* The IPv4 address of `host`, or NULL when the look-up fails or takes more than two seconds. */
const char *host_resolve(struct arena *arena, const char *host);

/* Whether `host` stands for one of this machine's IPv4 addresses. */
bool host_is_local(struct arena *arena, const char *host);

/* The address of this machine's name if that is one of its own, else 127.0.0.1. */
const char *host_own_address(struct arena *arena);
