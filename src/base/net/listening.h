/* Which TCP ports of this machine have a listener. The kernel is asked, since a connection that
 * says nothing can upset a server, or use up the one that it accepts. */
#pragma once

#include "base/address.h"

struct listening {
    struct listening_socket *items;
    int count;
    bool is_known; /* a sandbox may not list them */
};

struct listening listening_read(struct arena *arena);

/* If the host is a name, any address will do. */
bool listening_has(const struct listening *sockets, struct endpoint endpoint);
