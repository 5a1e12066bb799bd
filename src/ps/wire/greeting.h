/* The first frame of a connection to a server, and its answer. Both are little-endian, and each
 * begins with a name and a version, which no later version will move. */
#pragma once

#include "base/error.h"
#include "base/net/session.h"

enum {
    WIRE_VERSION = 2
};

#define WIRE_NAME "lb-rows"
#define NO_SHARD UINT32_MAX

struct wire_hello {
    char name[8];
    uint32_t version;
    uint32_t shard; /* on that server, or NO_SHARD for a control line */
    uint64_t client;
    uint32_t encrypted;
    uint32_t takes_steps; /* it trains in a mode that would not outlive a server */
    uint64_t invitation;  /* to share memory, or 0 */
};

struct wire_welcome {
    char name[8];
    uint32_t version;
    uint32_t shards; /* on this server */
    uint32_t encrypted;
    uint32_t index, servers;
    uint32_t shares_memory;
};

/* False if a server with so many shards cannot take this client in. */
bool hello_read(struct wire_hello *hello, struct frame frame, uint32_t shards);

/* The server that a client means to reach. */
struct wanted_server {
    uint32_t index, servers;
    bool encrypted;
};

bool welcome_read(struct wire_welcome *welcome, struct frame frame, struct wanted_server wanted,
                  struct error *error);
