/* The handover file: what a server saves beside its tables, so that workers which outlive it can
 * continue with its successor. It has the server's version, the de-duplication windows, and the
 * buffered pushes of a sync step. */
#pragma once

#include "ps/server/io_thread.h"

/* `version` is that of the tables as the save began. */
void handover_write(struct buffer *bytes, const struct save_tracker *tracker, uint64_t version,
                    struct shard *shards, struct io_thread *const *io_threads);

/* Call it once the tables are loaded. `records` gets each shard's de-duplication windows. A file
 * from another release, or for another number of shards, is ignored, since no worker can continue
 * with such a server. False if it is damaged. */
bool handover_read(const struct buffer *bytes, struct save_tracker *tracker, struct shard *shards,
                   struct buffer *records);

/* The file's name, within the save's subdirectory `dir`. */
const char *handover_name(struct arena *arena, const char *dir,
                          const struct ps_server_setup *setup);
