/* The thread that owns one shard. Clients connect to each shard, so keepers share nothing, and no
 * request passes from one thread to another. */
#pragma once

#include "ps/server/store.h"

struct keeper;

/* NULL if no thread can be started. */
struct keeper *keeper_start(const struct ps_config *config, size_t shard, size_t shards,
                            struct shard_limit limit);

/* From any thread. Takes over the link, which replaces any earlier one of that client. */
void keeper_hand_over(struct keeper *keeper, uint64_t client, const struct link *link);

void keeper_stop(struct keeper *keeper);
