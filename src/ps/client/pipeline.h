/* A client's data connections to all shards, and the pipelining of one call over them.
 *
 * Each shard has a window of chunks in flight, and one poll() loop serves all shards. A broken
 * connection is made again, and the unanswered chunks are retransmitted under their old sequence
 * numbers, by which the shard de-duplicates them. */
#pragma once

#include "ps/client/connect.h"
#include "ps/rules/keys.h"

#include <poll.h>

/* The connection to one shard, and its progress in the current call. */
struct shard_route {
    struct data_conn conn;
    size_t server;
    struct partition partition;
    uint64_t sequence; /* of the last request of the calls before this one */
    size_t chunks, answered;
    size_t sent; /* on this connection, or answered on an earlier one */
    size_t ever_sent;
    struct table_version seen; /* in the last response; zeroed for a server that is not checked */
};

struct pipeline {
    struct server_list servers;
    uint64_t identity;
    uint32_t *first_shard; /* as in `struct shard_map` */
    size_t shards;
    struct shard_route *routes;
    struct pollfd *polls;
    bool can_be_full; /* some server has a memory limit, and does not evict */
    bool is_broken;   /* it failed in the middle of a call, and can make no other */
};

/* Builds a chunk's payload, and returns its header without the sequence number. A retransmission
 * calls it again. */
typedef struct data_header chunk_builder(const void *context, size_t shard, size_t chunk,
                                         void *payload);

/* A call is some number of chunks for each shard. */
struct pipeline_call {
    size_t (*count_chunks)(const void *context, size_t shard);
    chunk_builder *build;
    /* Takes a chunk's response. False if it has the wrong length. */
    bool (*consume)(const void *context, size_t shard, size_t chunk, const void *payload,
                    size_t length);
    const void *context;
};

bool pipeline_open(struct pipeline *pipeline, const struct server_list *servers,
                   struct error *error);
void pipeline_close(struct pipeline *pipeline);

/* After a refusal no more chunks are sent, and those before it stay applied. It fails with
 * ERROR_UNAVAILABLE if a server is unreachable or silent for the whole timeout. */
bool pipeline_execute(struct pipeline *pipeline, const struct pipeline_call *call,
                      struct error *error);
