/* The handshake of a connection to a server, after authentication: the client's hello and the
 * server's welcome. Both are little-endian, and begin with a name and a version in every
 * release. */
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
    uint32_t shard; /* on that server, or NO_SHARD for a control connection */
    uint64_t client;
    uint32_t encrypted;
    uint32_t has_steps; /* its training mode cannot survive the restart of one server */
    uint64_t shm_name;  /* the name of its socket for shared memory, or 0 */
    uint64_t suites;    /* as from cipher_suites() */
};

/* A server's tables after `version` changes in one run of its process. */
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
    uint32_t can_be_full; /* so a push in several chunks must reserve its rows first */
    uint32_t on_loss;     /* enum loss_policy */
    uint32_t ancestor_count;
    uint64_t run;
    /* For each earlier run of this server, the version that the tables include. */
    struct table_version ancestors[MAX_ANCESTORS];
};

/* What a client does on finding that a server has lost changes that it had acknowledged. */
enum loss_policy {
    LOSS_FAILS,
    LOSS_WARNS,     /* the server has a checkpoint_interval */
    LOSS_UNCHECKED, /* a launcher restarts the workers too, or reports the loss */
};

/* False if a server with `shards` shards cannot accept this client. */
bool hello_read(struct wire_hello *hello, struct frame frame, uint32_t shards);

/* The server that a client means to reach. */
struct expected_server {
    uint32_t index, servers;
    bool encrypted;
};

bool welcome_read(struct wire_welcome *welcome, struct frame frame, struct expected_server wanted,
                  struct error *error);
