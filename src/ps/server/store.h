/* One shard's part of every table, and the requests that it answers. It does no I/O. */
#pragma once

#include "ps/table/shard.h"
#include "ps/wire/link.h"

struct dense_part {
    size_t size; /* of the whole table, or 0 until it is known */
    size_t count;
    struct pages memory; /* the weights, and then each piece's state */
    struct dense_progress progress;
};

struct store {
    const struct ps_config *config;
    size_t shard, shards; /* over all servers */
    struct shard *sparse; /* by the table's place in the configuration, as `dense` is */
    struct dense_part *dense;
};

/* `limit` is for each sparse table. */
void store_init(struct store *store, const struct ps_config *config, size_t shard, size_t shards,
                struct shard_limit limit);
void store_free(struct store *store);

/* Whether doing it twice would differ from doing it once. */
bool operation_changes_rows(uint32_t operation);

/* Writes the answer's payload, of up to LARGEST_PAYLOAD, and its length. A request that is refused
 * has changed nothing. */
bool store_serve(struct store *store, const struct header *request, const void *payload,
                 void *answer, uint32_t *length, struct error *error);
