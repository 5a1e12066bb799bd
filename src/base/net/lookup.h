/* Looking up a name. getaddrinfo() has no deadline, so it runs in a thread that can be left behind.
 */
#pragma once

#include "base/clock.h"
#include "base/net/ip.h"

enum {
    MAX_ADDRESSES = 8
};

/* IPv4 comes first, since Paddle knows no other. */
struct addresses {
    struct ip items[MAX_ADDRESSES];
    int count;
};

/* Returns a descriptor that becomes readable with the answer, or -1. Close it to give up. */
int lookup_start(const char *host);
/* Reads the answer, and closes the descriptor. */
struct addresses lookup_finish(int fd);

/* Both in one. False if no answer came in time. */
bool lookup_wait(const char *host, millis timeout, struct addresses *addresses);
