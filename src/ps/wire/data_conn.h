/* A data connection: the binary protocol between a client and one shard. It never blocks.
 *
 * A message is a header and a payload, both little-endian, and each followed by a tag if the
 * connection is encrypted. Payloads are built and read in the connection's own buffers, so a row is
 * copied only once. With shared memory they stay there, and only headers use the socket. */
#pragma once

#include "base/net/cipher.h"
#include "ps/table/pages.h"

enum {
    /* A batch is sent in chunks of about this size. They stay in the cache, and the two ends work
     * on different chunks at once. */
    CHUNK_BYTES = 256 * 1024,
    /* With room for one row of the largest kind. */
    MAX_PAYLOAD_BYTES = CHUNK_BYTES + 4096,
    /* Of one client's requests to a shard. This is also the shard's de-duplication window. */
    MAX_IN_FLIGHT = 64,
    /* The same with shared memory, which has a slot for each request and one for its response. */
    SHM_IN_FLIGHT = 4,
    SHM_BYTES = 2 * SHM_IN_FLIGHT * MAX_PAYLOAD_BYTES,
    MAX_TRAINERS = 65536,
};

enum data_operation {
    /* The payload is `count` keys, and for a push their gradients. `size` is the width of a pulled
     * row. */
    OPERATION_PULL = 1,
    OPERATION_PEEK,
    OPERATION_PUSH,
    OPERATION_ADD, /* to the weights, bypassing the optimiser */
    /* These are for `count` of a shard's elements from `offset` on. `size` is that of the whole
     * table. */
    OPERATION_DENSE_PULL,
    OPERATION_DENSE_PUSH,
    OPERATION_DENSE_ADD,
    OPERATION_DENSE_SET,
    OPERATION_DENSE_INITIALISE, /* sets them, unless that would undo their training */
    OPERATION_STATISTICS,
    /* Applies the buffered pushes of sync step `size`, averaged over `count` workers. The payload
     * lists the workers that are not among them, in 32 bits each. */
    OPERATION_APPLY,
    /* Sets room aside for the rows of `count` keys, until the client's next call has ended or it
     * releases them. Once all shards have, none refuses a push that another has applied. */
    OPERATION_RESERVE,
    OPERATION_RELEASE,
    /* Responses. A refusal has an `enum error_kind` in `count`, and the message as its payload. */
    OPERATION_DONE,
    OPERATION_REFUSED,
};

struct data_header {
    uint64_t sequence; /* counts a client's requests to a shard, over all its connections */
    uint32_t operation;
    uint32_t table;
    uint32_t count;
    uint32_t offset;
    uint32_t size;
    uint32_t length;      /* of the payload */
    uint32_t sync_worker; /* the worker's index + 1, for a sync push that is buffered */
    uint32_t job;         /* of such a push or of OPERATION_APPLY, as in a barrier reply */
    uint32_t step;        /* of such a push: the job's last step before it */
    uint32_t ends_call;   /* it is the call's last chunk for this shard */
    uint64_t version;     /* in a response: the server's number of changes in this run */
};

struct table_stats {
    uint64_t rows;
    uint64_t embedx_rows;
    uint64_t bytes;
    uint64_t evicted;
    uint64_t dense_size; /* or 0 until it is known */
};

struct data_conn {
    int fd; /* -1 for none */
    bool encrypted;
    struct cipher cipher;
    struct pages in, out;
    struct pages shared; /* the requests' slots and then the responses', or zeroed */
    bool is_client;
    size_t received, sent, to_send;
    struct data_header header; /* of the message that is being received */
};

struct data_conn_setup {
    int fd;
    const struct cipher *cipher;
    bool encrypted;
    struct pages shared; /* SHM_BYTES that the other end has too, or zeroed */
    bool is_client;
    enum cipher_suite suite;
};

/* Takes over the socket and the shared memory, even if it runs out of memory and fails. */
bool data_conn_open(struct data_conn *conn, struct data_conn_setup setup);
void data_conn_close(struct data_conn *conn);

size_t data_conn_max_in_flight(const struct data_conn *conn);

/* Where to build the payload of the next message, once all before it is sent. */
void *data_conn_payload_to_send(const struct data_conn *conn, uint64_t sequence);
/* Queues the message, for data_conn_flush(). */
void data_conn_queue(struct data_conn *conn, struct data_header header);

enum transfer_status {
    TRANSFER_DONE,
    TRANSFER_WAITING,
    TRANSFER_BROKEN,
};

enum transfer_status data_conn_flush(struct data_conn *conn);

/* After TRANSFER_DONE, the header and the payload are valid until the next call. */
enum transfer_status data_conn_receive(struct data_conn *conn);
const void *data_conn_payload(const struct data_conn *conn);
