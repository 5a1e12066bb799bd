/* A parameter server: a thread that takes connections, and one for each shard. */
#pragma once

#include "ps/server/store.h"

enum {
    MOST_SHARDS = 256 /* on one server */
};

struct ps_server_setup {
    const struct ps_config *config; /* which must last */
    int listener;                   /* which the server takes over */
    const char *token;              /* or NULL */
    bool demands_encryption;
    /* Every server of a job has the same number of shards. */
    int index, servers, shards;
    struct shard_limit limit; /* for this server, shared equally by its shards and sparse tables */
};

struct ps_server;

struct ps_server *ps_server_start(const struct ps_server_setup *setup, struct error *error);
void ps_server_stop(struct ps_server *server);
