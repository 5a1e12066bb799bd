/* The I/O thread of one shard: an event loop over the clients' data connections. Every client
 * connects to every shard, so these threads share nothing and no request passes between them.
 *
 * It de-duplicates requests by sequence number, so a change that is retransmitted after a broken
 * connection is applied exactly once. */
#pragma once

#include "ps/server/save_tracker.h"
#include "ps/server/shard.h"

struct io_thread;

/* A client's de-duplication window: which of its requests have been executed. */
struct dedup_record {
    uint64_t client;
    uint64_t last_sequence;
    uint64_t refused; /* a bit for each of the latest requests, the last one lowest */
};

/* NULL if no thread can be started. The shard must outlive it. `records` are the `struct
 * dedup_record` from this server's predecessor. */
struct io_thread *io_thread_start(struct shard *shard, struct save_tracker *tracker,
                                  const struct buffer *records);

/* Appends the records of the clients that may still retransmit a change. Call it with the shard's
 * lock. */
void io_thread_list_records(const struct io_thread *io, struct buffer *records);

/* From any thread. A client counts as connected from before its welcome, or a server that is told
 * to stop could miss a worker that has just arrived. -1 takes that back. */
void io_thread_count_client(struct io_thread *io, int count);

/* From any thread. Takes over the connection of a client that was counted. It replaces any earlier
 * connection of that client. */
void io_thread_add_conn(struct io_thread *io, uint64_t client, const struct data_conn *conn);

/* From any thread. */
bool io_thread_has_clients(const struct io_thread *io);

void io_thread_stop(struct io_thread *io);
