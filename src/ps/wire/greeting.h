/* The first frame of a connection to a server, and its answer. Both are little-endian, and each
 * begins with a name and a version, which no later version will move. */
#pragma once

#include "base/error.h"
#include "base/net/session.h"

enum {
    WIRE_VERSION = 4,
    MAX_ANCESTORS = 64,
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
    uint64_t suites;      /* as from cipher_suites() */
};

/* A server's tables after so many changes in one run of its process. */
struct table_version {
    uint64_t run, version;
};

struct wire_welcome {
    char name[8];
    uint32_t version;
    uint32_t shards; /* on this server */
    uint32_t encrypted;
    uint32_t index, servers;
    uint32_t shares_memory;
    uint32_t suite;
    uint32_t can_be_full; /* so a push in several pieces needs its room reserved */
    uint32_t on_loss;     /* enum loss_policy */
    uint32_t ancestor_count;
    uint64_t run;
    /* How much of the earlier runs in this server's place its tables have. */
    struct table_version ancestors[MAX_ANCESTORS];
};

/* What a client does on finding that a server has lost changes that it had acknowledged. */
enum loss_policy {
    LOSS_FAILS,
    LOSS_WARNS,     /* the server has a checkpoint_interval */
    LOSS_UNCHECKED, /* a launcher restarts the workers too, or tells of the loss */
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
