/* A connection between a client and one shard, after its handshake. It never blocks.
 *
 * A message is a header and a payload, both little-endian, and each followed by a tag if the link
 * is encrypted. Payloads are built and read in the link's own buffers, so a row is copied only
 * once. If the two ends share memory, they stay in that, and only headers travel. */
#pragma once

#include "base/net/cipher.h"
#include "ps/table/pages.h"

enum {
    /* A batch goes in pieces of about this size. They stay in the cache, and the two ends then work
     * on different pieces at once. */
    PIECE_BYTES = 256 * 1024,
    /* With room for one row of the largest kind. */
    MAX_PAYLOAD = PIECE_BYTES + 4096,
    /* Of one client's requests to a shard. The shard remembers how so many went. */
    MAX_IN_FLIGHT = 64,
    /* The same with shared memory, where each has a place for its payload and one for its answer's.
     */
    SHARED_IN_FLIGHT = 4,
    SHARED_BYTES = 2 * SHARED_IN_FLIGHT * MAX_PAYLOAD,
    MAX_TRAINERS = 65536,
};

enum operation {
    /* The payload is `count` keys, and for a push their gradients. `size` is the width of a pulled
     * row. */
    OPERATION_PULL = 1,
    OPERATION_PEEK,
    OPERATION_PUSH,
    OPERATION_ADD, /* to the weights, with no rule */
    /* These are for `count` of a shard's elements from `offset` on, of `size` in the whole table.
     */
    OPERATION_DENSE_PULL,
    OPERATION_DENSE_PUSH,
    OPERATION_DENSE_ADD,
    OPERATION_DENSE_SET,
    OPERATION_DENSE_INITIALISE, /* sets them, unless that would undo their training */
    OPERATION_STATISTICS,
    /* Averages the held pushes of step `size` over `count` workers. The payload lists, in 32 bits
     * each, the workers that are not among them. */
    OPERATION_APPLY,
    /* Sets room aside for the rows of `count` keys, until the client's next call has ended or it
     * releases them. With that done on all shards, none refuses a push that another has taken. */
    OPERATION_RESERVE,
    OPERATION_RELEASE,
    /* The answers. A refusal has its reason in words, and an exit status in `count`. */
    OPERATION_DONE,
    OPERATION_REFUSED,
};

struct header {
    uint64_t sequence; /* counts a client's requests to a shard, over all its connections */
    uint32_t operation;
    uint32_t table;
    uint32_t count;
    uint32_t offset;
    uint32_t size;
    uint32_t length;    /* of the payload */
    uint32_t holder;    /* a worker's index + 1, for a push that waits for OPERATION_APPLY */
    uint32_t job;       /* of such a push or of OPERATION_APPLY, as in a passage */
    uint32_t step;      /* of such a push: the job's last step before it */
    uint32_t ends_call; /* it is the last piece of its call for this shard */
    uint64_t version;   /* in an answer: how many changes the server has made in this run */
};

struct statistics {
    uint64_t rows;
    uint64_t embedx_rows;
    uint64_t bytes;
    uint64_t evicted;
    uint64_t dense_size; /* or 0 until it is known */
};

struct link {
    int fd; /* -1 for none */
    bool encrypted;
    struct cipher cipher;
    struct pages in, out;
    struct pages shared; /* requests and then answers, or zeroed */
    bool is_client;
    size_t received, sent, to_send;
    struct header header; /* of the message that is being received */
};

struct link_setup {
    int fd;
    const struct cipher *cipher;
    bool encrypted;
    struct pages shared; /* SHARED_BYTES that the other end has too, or zeroed */
    bool is_client;
    enum cipher_suite suite;
};

/* Takes over the socket and the shared memory, even if it fails for want of more. */
bool link_open(struct link *link, struct link_setup setup);
void link_close(struct link *link);

size_t link_most_in_flight(const struct link *link);

/* Where to build the payload of the next message, once all before it is sent. */
void *link_payload_to_send(const struct link *link, uint64_t sequence);
void link_post(struct link *link, struct header header);

enum transfer {
    TRANSFER_DONE,
    TRANSFER_WAITING,
    TRANSFER_BROKEN,
};

enum transfer link_flush(struct link *link);

/* When done, the link's header and payload are valid until the next call. */
enum transfer link_receive(struct link *link);
const void *link_payload(const struct link *link);
